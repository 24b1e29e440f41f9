"""From the references of a batch to its tensors, on the host or on a device."""
