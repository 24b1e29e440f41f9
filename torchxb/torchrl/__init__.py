"""A compressed storage for TorchRL's replay buffers."""

from importlib.util import find_spec

if find_spec("torchrl") is None:
    raise ModuleNotFoundError(
        "torchxb.torchrl needs TorchRL: pip install 'torchxb[torchrl]'", name="torchrl"
    )

from torchxb.torchrl._storage import CompressedStorage

__all__ = ["CompressedStorage"]
