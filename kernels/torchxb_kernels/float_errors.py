"""Changes how NumPy treats floating-point errors, for one call only."""

from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

_Result = TypeVar("_Result")


def call_with(settings: dict[str, Any], function: Callable[..., _Result], *args: Any) -> _Result:
    """`function(*args)` under `np.errstate(**settings)`.

    A Ctrl-C while that is entered or left would leave the settings on for the user's own code.
    """
    before = np.geterr()
    try:
        with np.errstate(**settings):
            return function(*args)
    except BaseException:
        np.seterr(**before)
        raise
