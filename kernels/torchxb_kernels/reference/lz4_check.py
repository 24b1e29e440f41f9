"""Checks an LZ4 block by its specification, as lz4.c does."""


def check_lz4(block: bytes, length: int) -> None:
    """Raises ValueError unless every decoder makes exactly `length` bytes of the block."""
    at = made = 0
    while at < len(block):
        token = block[at]
        literals, at = _read_length(block, at + 1, token >> 4)
        at, made = at + literals, made + literals
        if (at, made) == (len(block), length):
            return
        distance = int.from_bytes(block[at : at + 2], "little")
        match, at = _read_length(block, at + 2, token & 15)
        # A block ends in 5 literals, and its last match starts 12 bytes or more before its end.
        if not 0 < distance <= made <= length - max(12, match + 4 + 5):
            break
        made += match + 4
    raise ValueError("an lz4 record is damaged")


def _read_length(block: bytes, at: int, count: int) -> tuple[int, int]:
    has_more = count == 15
    while has_more:
        if at >= len(block):
            raise ValueError("an lz4 record is cut short")
        count, has_more, at = count + block[at], block[at] == 255, at + 1
    return count, at
