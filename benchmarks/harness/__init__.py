"""What the benchmarks share: their data, the libraries that they compare, and their timing."""
