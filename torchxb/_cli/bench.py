"""Compare SB3's replay buffer with torchxb's on a Gymnasium environment."""

import argparse
import json
from dataclasses import asdict
from typing import Any

import torch

from torchxb._cli import machine, pictures
from torchxb._cli.comparison import Result, compare
from torchxb._cli.info import survey
from torchxb._cli.recording import record
from torchxb._cli.terminal import CommandError, table, times
from torchxb._core.stats import format_bytes

_CODECS = ["auto", "none", "rle", "pixel", "lz4", "zstd", "gzip"]


def run(args: argparse.Namespace) -> None:
    if args.plot:
        pictures.check(args.plot)
    codecs, sizes = args.codec or _CODECS, sorted(set(args.batch_size or [32, 256]))
    choices = [(codec, "auto") for codec in dict.fromkeys(codecs)]
    choices += [(codecs[0], backend) for backend in _backends(args.backend, args.device)]
    recording = record(args.env_id, args.envs, args.stack, args.transitions)
    results = compare(recording, choices, sizes, args.device, args.threads)

    title = (
        f"{args.env_id}: {recording.transitions:,} transitions from {args.envs} envs, "
        f"random policy, {args.device}, {args.threads} thread{'s' * (args.threads > 1)}"
    )
    legend = "After each figure: how many times smaller or faster than SB3's it is."
    print(title, _table(results), legend, sep="\n\n")
    if args.json:
        report: dict[str, Any] = {
            "machine": machine.describe("gymnasium") | {"devices": machine.devices()},
            **{name: getattr(args, name) for name in ("env_id", "envs", "threads")},
            "device": str(args.device),
            "observation_space": str(recording.observation_space),
            "transitions": recording.transitions,
            "results": [asdict(result) for result in results],
        }
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    if args.plot:
        pictures.draw_results(results, title, args.plot)


def _backends(named: list[str] | None, device: torch.device) -> list[str]:
    problems = survey(device)
    for name in named or ():
        if name not in problems:
            raise CommandError(f"unknown back end {name!r}: use any of {', '.join(problems)}")
        if problems[name]:
            raise CommandError(f"the {name} back end cannot run on {device}: {problems[name]}")
    return named or [name for name, problem in problems.items() if not problem]


def _table(results: list[Result]) -> str:
    sb3 = results[0]
    calls = ["add", *(f"sample({size})" for size in sb3.sample_seconds)]
    rows = [["buffer", "codec", "back end", "each", "", "a million"]]
    rows[0] += [cell for call in calls for cell in (call, "")]
    for result in results:
        size, gain = result.bytes_per_transition, (lambda _: "") if result is sb3 else times
        row = [result.buffer, result.codec, result.backend, f"{size:,.0f} B"]
        row += [gain(sb3.bytes_per_transition / size), format_bytes(size * 1e6)]
        for theirs, ours in zip(sb3.seconds, result.seconds, strict=True):
            row += [f"{ours * 1e6:,.{int(ours < 1e-4)}f} us", gain(theirs / ours)]
        rows.append(row)
    return table(rows, text_columns=3)
