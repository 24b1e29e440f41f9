"""The manual's tables and charts, made from the benchmarks' results."""
