"""The way from a store's pages to tensors on a device. docs/devices.md has the overview.

`choice` picks back ends, `route` stages a batch and has them decode it, `link` crosses the bus,
and `mirror` keeps pages on the far side of it.
"""
