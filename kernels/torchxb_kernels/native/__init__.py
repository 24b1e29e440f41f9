"""The C kernels. Importing this raises ImportError where they were not built."""

import os

from torchxb_kernels.native._native import (
    append,
    fits,
    forget_threads,
    gae,
    instruction_set,
    instruction_sets,
    is_aligned,
    put,
    tree_find,
    tree_set,
    use_instruction_set,
)
from torchxb_kernels.native.decoder import check, decode, draw, first_alike, read, take
from torchxb_kernels.native.encoder import Encoder
from torchxb_kernels.native.mover import move
from torchxb_kernels.native.zstd import link_zstd

link_zstd()
forget_threads()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=forget_threads)  # See Note [Threads].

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
