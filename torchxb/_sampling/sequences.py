"""Draws windows of consecutive items of one stream, uniformly among those within an episode.

Usually most windows are valid, and drawing again after a miss costs nothing that grows with the
buffer. Where valid ones are rare, they are picked from the index of steps instead.
"""

import numpy as np

from torchxb._sampling.episodes import Episodes
from torchxb._sampling.steps import RandInt
from torchxb_kernels.interface import Refs

_DRAWS_A_WINDOW = (2, 8)  # in each round of drawing, before the index is used
_SPARE_DRAWS = 8


def draw_windows(episodes: Episodes, count: int, length: int, randint: RandInt) -> Refs:
    """Returns rows shaped (count, length). No episode ends before a window's last item."""
    order = episodes.order
    starts = range(order.stored.start, order.stored.stop - (length - 1) * order.stride)
    if not starts:
        raise no_window_fits(episodes, length)
    found = np.empty((0, length), np.int64)
    if episodes.rule is None or length == 1:
        found = order.windows(starts.start + randint(len(starts), count), length)
        if len(found) == count:
            return found
    for draws in _DRAWS_A_WINDOW:
        tries = draws * (count - len(found)) + _SPARE_DRAWS
        tried = order.windows(starts.start + randint(len(starts), tries), length)
        found = np.concatenate([found, tried[episodes.are_whole(tried)]])[:count]
        if len(found) == count:
            return found
    lasts = episodes.steps().draw_lasts(count - len(found), length, order, randint)
    if lasts is None:
        raise no_window_fits(episodes, length)
    steps = np.arange(1 - length, 1, dtype=np.int64)
    return np.concatenate([found, order.shift(lasts[:, None], steps)])


def no_window_fits(episodes: Episodes, length: int) -> ValueError:
    lengths, rule = episodes.order.lengths(), episodes.rule
    if rule is None or lengths.max() < length:
        return ValueError(
            f"no sequence of {length} fits: the buffer holds {lengths.sum()} items in "
            f"{len(lengths)} stream(s), so the longest has {lengths.max()}"
        )
    names = episodes.index.flags.schema.names
    causes = [repr(names[c]) for c in sorted(rule.last_flags | rule.first_flags)]
    causes += ["a break"] * rule.has_breaks + ["end_episodes()"] * episodes.index.has_declared_ends
    return ValueError(
        f"no sequence of {length} fits: {' or '.join(causes)} ends every stored episode sooner. "
        "Ask for shorter ones, or pass boundary=None to cross ends"
    )
