"""Prove that a device decodes every byte right, and time it beside SB3."""

import argparse
import json
from typing import Any

import torch

from torchxb._cli import info, machine
from torchxb._cli.check.proof import wrong_bytes
from torchxb._cli.check.scenes import SCENES
from torchxb._cli.check.setups import Setup, setups_of
from torchxb._cli.terminal import CommandError, output_path, table, times
from torchxb._core.backends import DEVICE_BACKENDS
from torchxb._delivery.device import choice

_ROUNDS = 40
_TIMED_SCENES = "grey", "filmed colour"
_SLOW_BACKENDS = "numpy", "torch"  # These get a shorter proof, and are not timed.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", type=machine.device_argument, help="by default the GPU, if there is one")
    add("--json", type=output_path, metavar="PATH", help="also write the report here")


def run(args: argparse.Namespace) -> None:
    devices = machine.devices()
    device = choice.resolved(args.device or torch.device([*devices, "cpu"][1]))
    facts = info.facts() | {"device": f"{device}, {devices.get(str(device), device.type)}"}
    print(table([[name.replace("_", " "), str(fact)] for name, fact in facts.items()], 2))

    setups, failures, problems = list[Setup](), list[str](), info.survey(device)
    print("\nBack ends")
    for backend, problem in problems.items():
        print(f"  {backend:8}{' '.join((problem or 'self-check passed').split())}", flush=True)
        if problem is None:
            setups += setups_of(backend, device)
        elif backend not in DEVICE_BACKENDS or choice.is_present(backend, device):
            failures.append(backend)
    verdicts = _prove(setups, device)
    failures += [setup for setup, row in verdicts.items() if set(row.values()) != {"exact"}]
    timed = [s for s in setups if s.backend not in _SLOW_BACKENDS and str(s) not in failures]
    speed = _time([s for s in timed if s.way != "pageable" and s.codec != "zstd"], device)

    if args.json:
        report = {"machine": facts, "back_ends": problems, "bytes": verdicts, "microseconds": speed}
        args.json.write_text(json.dumps(report, indent=1) + "\n")
    if failures:
        raise CommandError(f"these failed: {'; '.join(failures)}. Please report all of the above")
    print("\nEvery byte was right.")


def _prove(setups: list[Setup], device: torch.device) -> dict[str, dict[str, str]]:
    conditions = {"cpu": "", "cuda": ", on a device that lags, with changes of stream"}
    print(
        "\nBatches over a ring that wraps" + conditions.get(device.type, ", on a device that lags")
    )
    verdicts = {}
    for setup in setups:
        row = verdicts[str(setup)] = {scene: _verdict(setup, scene, device) for scene in SCENES}
        faults = [f"{scene}: {verdict}" for scene, verdict in row.items() if verdict != "exact"]
        print(f"  {setup!s:26}{'; '.join(faults) or f'exact on {len(row)} scenes'}", flush=True)
    return verdicts


def _verdict(setup: Setup, scene: str, device: torch.device) -> str:
    try:
        wrong = wrong_bytes(setup, scene, device, 2 if setup.backend in _SLOW_BACKENDS else 4)
    except Exception as error:  # The report must go on.
        return " ".join(f"{type(error).__name__}: {error}".split())
    return f"{wrong:,} WRONG BYTES" if wrong else "exact"


def _time(setups: list[Setup], device: torch.device) -> dict[str, Any]:
    # These import SB3, which the other subcommands need not wait for.
    from torchxb._cli.check.speed import time_scene
    from torchxb._cli.timing import keep_freed_memory

    keep_freed_memory()
    torch.set_num_threads(1)  # as in the benchmarks, and steadier on a machine that is in use
    speed = {}
    for scene in _TIMED_SCENES:
        rows = [[f"Microseconds, {scene}", "", "ready", "host", "copy", "kernel", "beside SB3"]]
        results = time_scene(scene, setups, device, _ROUNDS)
        for call, by_buffer in results.items():
            for name, figures in by_buffer.items():
                cells = ["" if us is None else f"{us:,.0f}" for us in figures]
                gain = "" if name == "SB3" else times(by_buffer["SB3"].ready / figures.ready)
                rows.append([f"  {call}" * (name == "SB3"), name, *cells, gain])
        print("\n" + table(rows, text_columns=2), flush=True)
        speed[scene] = {c: {n: t._asdict() for n, t in by.items()} for c, by in results.items()}
    return speed
