"""Prove that a device decodes every byte right, and time it beside SB3."""

import argparse
import json
from itertools import product
from pathlib import Path
from typing import Any

import torch

from torchxb._cli import info, machine
from torchxb._cli.check import speed
from torchxb._cli.check.proof import wrong_bytes
from torchxb._cli.check.scenes import SCENES
from torchxb._cli.check.setups import Setup, setups_of
from torchxb._cli.terminal import CommandError, table, times
from torchxb._cli.timing import keep_freed_memory
from torchxb._core.backends import DEVICE_BACKENDS
from torchxb._delivery.device import choice

_ROUNDS = 40
_TIMED_SCENES = "grey", "filmed colour"
_SLOW_BACKENDS = "numpy", "torch"  # These get a shorter proof, and are not timed.


def run(args: argparse.Namespace) -> None:
    devices = machine.devices()
    device = choice.resolved(args.device or torch.device([*devices, "cpu"][1]))
    facts = info.facts() | {"device": f"{device}, {devices.get(str(device), device.type)}"}
    print(table([[name.replace("_", " "), str(fact)] for name, fact in facts.items()], 2))

    check = _Check(device, facts, args.json)
    exact = check.prove(check.examine_backends())
    timed = [setup for setup in exact if setup.backend not in _SLOW_BACKENDS]
    check.time([setup for setup in timed if setup.way != "pageable" and setup.codec != "zstd"])
    if failures := check.report["failures"]:
        raise CommandError(f"these failed: {'; '.join(failures)}. Please report all of the above")
    print("\nEvery byte was right.")


class _Check:
    """The steps. Each result is printed and saved at once, in case a driver ends the process."""

    def __init__(self, device: torch.device, facts: dict[str, Any], path: Path | None) -> None:
        self._device, self._path = device, path
        self.report: dict[str, Any] = {
            "machine": facts,
            "back_ends": {},
            "bytes": {},
            "microseconds": {},
            "failures": [],
            "is_complete": False,
        }

    def examine_backends(self) -> list[Setup]:
        """Runs every self-check. Returns the setups of the back ends that passed."""
        device, setups = self._device, list[Setup]()
        print("\nBack ends")
        for backend, problem in info.survey(device).items():
            is_installed = backend not in DEVICE_BACKENDS or choice.is_present(backend, device)
            self._note_self_check(backend, problem, is_installed)
            if problem is None and choice.has_fetch(backend, device):
                self._note_self_check("fetch", choice.diagnose_fetch(backend, device), True)
            if problem is None:
                setups += setups_of(backend, device)
        return setups

    def _note_self_check(self, name: str, problem: str | None, is_installed: bool) -> None:
        print(f"  {name:8}{' '.join((problem or 'self-check passed').split())}", flush=True)
        self.report["back_ends"][name] = problem
        self._save(failure=name if problem and is_installed else None)

    def prove(self, setups: list[Setup]) -> list[Setup]:
        """Returns the setups that gave every byte right, by the way that they name."""
        lags = {"cpu": "", "cuda": ", on a device that lags, with changes of stream"}
        conditions = lags.get(self._device.type, ", on a device that lags")
        print("\nBatches over a ring that wraps" + conditions)
        for setup in setups:
            row = {scene: _verdict(setup, scene, self._device) for scene in SCENES}
            faults = "; ".join(f"{scene}: {said}" for scene, said in row.items() if said != "exact")
            print(f"  {setup!s:26}{faults or f'exact on {len(row)} scenes'}", flush=True)
            self.report["bytes"][str(setup)] = row
            self._save(failure=str(setup) if faults else None)
        return [setup for setup in setups if str(setup) not in self.report["failures"]]

    def time(self, setups: list[Setup]) -> None:
        keep_freed_memory()
        torch.set_num_threads(1)  # as in the benchmarks, and steadier on a machine that is in use
        device = self._device

        def profile(calls: dict[str, speed.Call]) -> dict[str, speed.Times]:
            return {name: speed.device_times(call, device) for name, call in calls.items()}

        measures = {"timing": lambda calls: speed.wall_times(calls, device, _ROUNDS)}
        if speed.can_profile(device):
            measures["profiling"] = profile
        for (step, measure), scene in product(measures.items(), _TIMED_SCENES):
            try:
                contest = speed.Contest(speed.made_up(scene), setups, device)
                results = {call: measure(by_buffer) for call, by_buffer in contest.calls.items()}
                contest.confirm()
                del contest  # or two scenes' buffers would be in memory at once
            except Exception as error:  # The report must go on.
                print(f"\n{step.capitalize()} {scene}: {_one_line(error)}", flush=True)
                self._save(failure=f"{step} {scene}")
            else:
                self._note_times(scene, results)
        self.report["is_complete"] = True
        self._save()

    def _note_times(self, scene: str, results: dict[str, dict[str, dict[str, float]]]) -> None:
        saved, rows = self.report["microseconds"].setdefault(scene, {}), []
        parts = list(results["PPO epoch"]["SB3"])
        for call, by_buffer in results.items():
            for name, figures in by_buffer.items():
                saved.setdefault(call, {}).setdefault(name, {}).update(figures)
                cells = [f"{figures[part]:,.0f}" if part in figures else "" for part in parts]
                is_compared = name != "SB3" and "ready" in figures
                gain = times(by_buffer["SB3"]["ready"] / figures["ready"]) if is_compared else ""
                rows.append([f"  {call}" * (name == "SB3"), name, *cells, gain])
        header = [f"Microseconds, {scene}", "", *parts, "beside SB3" * ("ready" in parts)]
        print("\n" + table([header, *rows], text_columns=2), flush=True)
        self._save()

    def _save(self, failure: str | None = None) -> None:
        if failure:
            self.report["failures"].append(failure)
        if self._path:
            self._path.write_text(json.dumps(self.report, indent=1) + "\n")


def _verdict(setup: Setup, scene: str, device: torch.device) -> str:
    try:
        wrong = wrong_bytes(setup, scene, device, 2 if setup.backend in _SLOW_BACKENDS else 4)
    except Exception as error:  # The report must go on.
        return _one_line(error)
    return f"{wrong:,} WRONG BYTES" if wrong else "exact"


def _one_line(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())
