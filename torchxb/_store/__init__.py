"""The store, which writes rows of columns and reads batches for every kind of buffer."""
