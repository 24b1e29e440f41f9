"""Chooses between rle and a library codec, for one stream. selector.h does the same.

The cost of rle shows only over many frames, since they share keys, so frames are counted in
windows. In a trial window, frames are written with the codec in use and also measured with the
other. Each time that a trial confirms the choice, the rest before the next trial doubles, unless
the sizes change much. A near tie goes to rle, which is faster.
"""

from dataclasses import dataclass

_WINDOW_FRAMES = 32
_FRAMES_FOR_A_SAMPLE = 8  # a library is slow, and its sizes do not depend on other frames
_LONGEST_REST = 64


@dataclass
class Selector:
    uses_library: bool = False
    frames: int = 0  # in this window, as are the next two
    spent: int = 0
    trial_spent: int = 0
    rest: int = 0  # windows until the next trial
    last_rest: int = 0
    least: int = 0  # a window whose size is outside these two ends the rest
    most: int = 0

    @property
    def trial_weight(self) -> int:
        """How many frames the next one stands for in the trial, or 0 if it is not measured."""
        if self.rest:
            return 0
        if self.uses_library:
            return 1
        return 0 if (self.frames + 1) % _FRAMES_FOR_A_SAMPLE else _FRAMES_FOR_A_SAMPLE

    def count_frame(self, size: int, trial_size: int) -> None:
        self.trial_spent += self.trial_weight * trial_size
        self.spent += size
        self.frames += 1
        if self.frames < _WINDOW_FRAMES:
            return
        if not self.rest:
            self._choose()
        elif not self.least <= self.spent <= self.most:
            self.rest = self.last_rest = 0
        else:
            self.rest -= 1
        self.frames = self.spent = self.trial_spent = 0

    def _choose(self) -> None:
        sizes = self.spent, self.trial_spent
        library, rle = sizes if self.uses_library else reversed(sizes)
        prefers_library = 8 * library < 7 * rle
        rest = max(1, 2 * self.last_rest) if prefers_library == self.uses_library else 0
        self.rest = self.last_rest = min(rest, _LONGEST_REST)
        self.uses_library = prefers_library
        # rle's sizes swing with its keys, which says nothing while it is far ahead.
        self.least = library // 2 if prefers_library else 0
        self.most = 2 * library if prefers_library else max(2 * rle, library // 2)
