"""`TensorBuffer`, and the samplers and dataset readers that go with it."""
