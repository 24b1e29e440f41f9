"""The C kernels. Importing this raises ImportError where they were not built."""

from torchxb_kernels.native._native import (
    append,
    fits,
    gae,
    instruction_set,
    instruction_sets,
    is_aligned,
    put,
    tree_find,
    tree_set,
    use_instruction_set,
)
from torchxb_kernels.native.decoder import check, decode, first_alike, read, take
from torchxb_kernels.native.draws import draw
from torchxb_kernels.native.encoder import Encoder
from torchxb_kernels.native.mover import move
from torchxb_kernels.native.zstd import link_zstd

link_zstd()

NAME = "native"
new_encoder = Encoder

__all__ = [
    "NAME",
    "append",
    "check",
    "decode",
    "draw",
    "first_alike",
    "fits",
    "gae",
    "instruction_set",
    "instruction_sets",
    "is_aligned",
    "move",
    "new_encoder",
    "put",
    "read",
    "take",
    "tree_find",
    "tree_set",
    "use_instruction_set",
]
