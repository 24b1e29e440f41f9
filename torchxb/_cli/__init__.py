"""The `torchxb` command. Each subcommand is a module with `add_arguments` and `run`."""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import torchxb
from torchxb._cli import bench, check, info, inspect
from torchxb._cli.terminal import CommandError, printable

_SUBCOMMANDS = {"bench": bench, "check": check, "info": info, "inspect": inspect}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(arguments: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="torchxb", description="Measure, diagnose and inspect torchxb buffers.")
    parser.add_argument("--version", action="version", version=f"torchxb {torchxb.__version__}")
    subparsers = parser.add_subparsers(dest="subcommand", required=True)
    for name, module in _SUBCOMMANDS.items():
        summary = module.__doc__
        module.add_arguments(subparsers.add_parser(name, help=summary, description=summary))
    args = parser.parse_args(arguments)
    try:
        _SUBCOMMANDS[args.subcommand].run(args)
    except (CommandError, OSError) as error:
        print(f"torchxb {args.subcommand}:", *map(printable, str(error).split()), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0
