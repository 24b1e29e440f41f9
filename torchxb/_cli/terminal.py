"""What the subcommands share: their error, the check of an output's path, and tables."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path


class CommandError(Exception):
    """Something for the user to put right. It is shown as one line, with no traceback."""


def output_path(text: str) -> Path:
    """Checks a path for a result now, so that a mistake does not show only after all the work."""
    path = Path(os.path.expanduser(text))
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder, so name a file in it")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def printable(text: str) -> str:
    """Escapes a terminal's control codes, which text from a file could hold."""
    return "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def times(ratio: float) -> str:
    return f"{ratio:.0f}x" if ratio >= 10 else f"{ratio:.1f}x" if ratio >= 1 else f"{ratio:.2g}x"


def table(rows: Sequence[Sequence[str]], text_columns: int) -> str:
    """Aligned columns: the first `text_columns` to the left, and figures to the right."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join(
            cell.ljust(width) if c < text_columns else cell.rjust(width)
            for c, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        for row in rows
    ]
    return "\n".join(line.rstrip() for line in lines)
