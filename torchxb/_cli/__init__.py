"""The `torchxb` command. Each subcommand is a module of its name, with a function `run`."""

import sys
from collections.abc import Sequence
from importlib import import_module

from torchxb._cli.arguments import parser
from torchxb._cli.terminal import CommandError, printable


def main(arguments: Sequence[str] | None = None) -> int:
    args = parser().parse_args(arguments)
    try:
        import_module(f"{__name__}.{args.subcommand}").run(args)
    except (CommandError, OSError) as error:
        print(f"torchxb {args.subcommand}:", *map(printable, str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
