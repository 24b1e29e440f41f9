"""The texts of a table. Each distinct one is kept once, and its columns hold numbers for them.

Note [Counting uses]
A text is dropped when no row has its code any more. The counts are not part of a write's commit.
Instead a write first counts the codes that it brings, and later `settle` looks at what its rows
hold and takes away the others, whether or not it was committed. So whenever Ctrl-C lands, a count
can only be left too high, which keeps a text for too long and never loses one.
"""

from collections import Counter
from typing import Any

import numpy as np
from typing_extensions import Self

from torchxb._core.errors import FormatError
from torchxb_kernels.interface import Array, Refs, Rows

_BYTES_AN_ENTRY = 200  # Python's objects and dict entries, measured with tracemalloc
_ERRORS = "surrogatepass"  # With this, every str comes back exactly.


class Texts:
    """The code 0 stands for None, so a row that was never written has that."""

    def __init__(self) -> None:
        self.nbytes = 0
        self._texts: dict[int, bytes] = {}
        self._codes: dict[bytes, int] = {}
        self._uses = Counter[int]()
        self._last_code = 0
        # For each column of the last write: the column, the rows, and their old and new codes.
        self._unsettled: list[tuple[Array, Rows, list[int]]] = []

    def __len__(self) -> int:
        return len(self._texts)

    def encode(
        self, which: list[int], columns: list[Any], values: list[Any], at: Rows
    ) -> list[Any]:
        """`values`, with codes for those of the columns `which`, that are about to be written."""
        self.settle()
        values = values.copy()
        for c in which:
            if values[c] is not None:
                given = values[c].ravel().tolist()
                code_of = {text: self._code(text) for text in dict.fromkeys(given)}
                codes, old = [code_of[text] for text in given], _codes_at(columns[c], at)
                self._uses.update(codes)
                self._unsettled.append((columns[c], at, old + codes))
                values[c] = np.array(codes, np.int64).reshape(values[c].shape)
        return values

    def _code(self, text: str | None) -> int:
        if text is None:
            return 0
        data = text.encode("utf-8", _ERRORS)
        if data not in self._codes:
            self._last_code += 1
            self._add(self._last_code, data)
        return self._codes[data]

    def _add(self, code: int, data: bytes) -> None:
        self._texts[code] = data
        self._codes[data] = code
        self.nbytes += len(data) + _BYTES_AN_ENTRY

    def settle(self) -> None:
        """Drops the texts that the last write left unused. See Note [Counting uses]."""
        while self._unsettled:
            column, at, counted = self._unsettled.pop()
            for code, count in (Counter(counted) - Counter(_codes_at(column, at))).items():
                self._uses[code] -= count
                if self._uses[code] <= 0 and (data := self._texts.get(code)) is not None:
                    del self._codes[data], self._texts[code], self._uses[code]
                    self.nbytes -= len(data) + _BYTES_AN_ENTRY

    def decode(self, codes: Refs) -> Array:
        """The texts for these codes, in an array of objects of the same shape."""
        listed = codes.ravel().tolist()
        try:
            text_of = {c: self._texts[c].decode("utf-8", _ERRORS) for c in set(listed) if c}
        except (KeyError, UnicodeError):
            raise FormatError("the saved buffer is damaged: an item's text is missing") from None
        return np.array([*map(text_of.get, listed)], object).reshape(codes.shape)

    def state(self) -> dict[str, Array]:
        self.settle()
        texts = {code: data for code, data in self._texts.items() if self._uses[code] > 0}
        entries = [[*texts], [*map(self._uses.__getitem__, texts)], [*map(len, texts.values())]]
        data = np.frombuffer(bytearray().join(texts.values()), np.uint8)
        return {"entries": np.array(entries, np.int64).T.copy(), "data": data}

    @classmethod
    def from_state(cls, state: dict[str, Array]) -> Self:
        self, data, start = cls(), state["data"].tobytes(), 0
        for code, uses, size in state["entries"].astype(np.int64, casting="equiv").tolist():
            if code <= self._last_code or size < 0:
                raise ValueError("its texts are out of order")
            self._add(code, data[start : start + size])
            self._uses[code], self._last_code, start = uses, code, start + size
        if start != len(data) or len(self._codes) != len(self._texts):
            raise ValueError("its texts do not fit their sizes")
        return self


def _codes_at(column: Array, at: Rows) -> list[int]:
    codes: list[int] = np.ravel(column[at]).tolist()
    return codes
