"""The command line. Importing torch takes seconds, so nothing here does that before it must."""

import argparse
from typing import TYPE_CHECKING, NoReturn

import torchxb
from torchxb._cli.terminal import output_path

if TYPE_CHECKING:
    import torch

_PICTURE = "as .png, .svg or .pdf"


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def parser() -> argparse.ArgumentParser:
    top = _Parser(prog="torchxb", description="Measure, diagnose and inspect torchxb buffers.")
    top.add_argument("--version", action="version", version=f"torchxb {torchxb.__version__}")
    subparsers = top.add_subparsers(dest="subcommand", required=True)

    def subcommand(name: str, summary: str) -> argparse.ArgumentParser:
        return subparsers.add_parser(name, help=summary, description=summary)

    _bench(subcommand("bench", "Compare SB3's buffer with torchxb's on a Gymnasium environment."))
    _check(subcommand("check", "Prove that a device decodes every byte right, and time it."))
    subcommand("info", "Show versions, devices and back ends, fit to paste into a bug report.")
    _inspect(subcommand("inspect", "Verify a saved buffer, and list its fields and their sizes."))
    return top


def _bench(parser: argparse.ArgumentParser) -> None:
    def number(name: str, text: str, default: int | None = None) -> None:
        parser.add_argument(name, type=_count, default=default, metavar="N", help=text)

    add = parser.add_argument
    add("env_id", help="such as CartPole-v1, MsPacmanNoFrameskip-v4 or module:Name-v0")
    number("--transitions", "how many to record (default: 10,000, or fewer if slow or large)")
    number("--envs", "environments played side by side (default: 4)", 4)
    number("--stack", "frames in an observation (default: 4 for Atari, else 1)")
    number("--threads", "torch's threads while timing (default: 1)", 1)
    add("--device", type=_device, default="cpu", help="where batches go (default: cpu)")
    add("--codec", type=_codec, nargs="+", action="extend", help="such as zstd/3 (default: each)")
    add(
        "--backend",
        nargs="+",
        action="extend",
        help="back ends to try with the first codec (default: each that runs)",
    )
    add(
        "--batch-size",
        type=_count,
        nargs="+",
        action="extend",
        metavar="N",
        help="the sizes of the timed samples (default: 32 and 256)",
    )
    add("--json", type=output_path, metavar="PATH", help="also write the figures here")
    add("--plot", type=output_path, metavar="PATH", help=f"also draw them, {_PICTURE}")


def _check(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", type=_device, help="the device to prove (default: the first GPU, else cpu)")
    add("--json", type=output_path, metavar="PATH", help="also write the report here")


def _inspect(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", help="written by a buffer's save()")
    add("--sheet", type=output_path, metavar="PATH", help=f"draw frames, {_PICTURE}")
    add(
        "--episode",
        type=int,
        metavar="N",
        help="describe this episode of a TensorBuffer, from 0, and draw each of its cameras",
    )
    add("--field", help="the field to draw (default: the first of images, or each camera)")
    add(
        "--frames",
        type=_count,
        metavar="N",
        help="how many to draw, from oldest to newest (default: 32, or 8 for each camera)",
    )


def _count(text: str) -> int:
    try:
        number = int(text)
    except ValueError:
        number = 0
    if number < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return number


def _device(text: str) -> "torch.device":
    from torchxb._cli.machine import device_argument

    return device_argument(text)


def _codec(text: str) -> str:
    from torchxb._core.codecs import Codec

    try:
        Codec(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text
