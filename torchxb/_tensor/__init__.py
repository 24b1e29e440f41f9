"""`TensorBuffer`, the ring of items under it, and its prioritised sampler."""
