"""The way from a store's pages to tensors on a device. docs/devices.md has the overview.

`choice` picks the back ends, and `route` plans a batch and has them decode it. `link` crosses the
bus, `pinning` owns the host memory that a GPU reads, and `mirror` keeps pages on the device.
"""
