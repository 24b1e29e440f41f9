"""How every benchmark measures, and how it keeps its results. See docs/benchmarks.md."""

import argparse
import gc
import json
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter
from typing import Any

import psutil
import torch

from torchxb._cli.machine import describe
from torchxb._cli.timing import keep_freed_memory

RESULTS = Path(__file__).resolve().parents[1] / "results"
BENCHMARKS = (
    *("peers", "pictures", "filters", "cores", "threads", "codecs", "training", "growth"),
    *("vectors", "tensor", "sequences", "episodes", "streams", "priorities", "pauses", "sharing"),
    *("torchrl", "torchrl_steps", "devices", "ray", "disk"),
)


def steady_timing(fresh_pages: bool = False) -> None:
    torch.set_num_threads(1)
    keep_freed_memory(not fresh_pages)


def microseconds(function: Callable[..., Any], *args: Any) -> float:
    start = perf_counter()
    function(*args)
    return (perf_counter() - start) * 1e6


def take_turns(calls: Mapping[str, Callable[[], Any]], rounds: int) -> dict[str, float]:
    """Each call's median in microseconds. In turns, so that a slow spell slows them all alike."""
    times = [{name: microseconds(call) for name, call in calls.items()} for _ in range(rounds)]
    return {name: median(turn[name] for turn in times) for name in calls}


def in_long_turns(
    calls: Mapping[str, Callable[[], Any]], repeats: int, rounds: int
) -> dict[str, float]:
    """The same, where a turn is `repeats` calls."""

    def turn(call: Callable[[], Any]) -> None:
        for _ in range(repeats):
            call()

    times = take_turns({name: partial(turn, call) for name, call in calls.items()}, rounds)
    return {name: time / repeats for name, time in times.items()}


def in_fresh_process(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)` in a new interpreter, whose heap has no freed memory to hide growth in."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *args).result()


def in_forked_process(function: Callable[..., Any], *args: Any) -> Any:
    """The same, seconds sooner: in a fork of an interpreter that has only imported the libraries.

    A fork pages their code in again, so use them a little before reading the resident set.
    """
    context = get_context("forkserver")
    context.set_forkserver_preload(["torchxb.sb3", "sb3_extra_buffers.compressed", "torchrl.data"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *args).result()


def resident_bytes() -> int:
    """Take it before and after, in a fresh process that has its imports and data loaded."""
    gc.collect()
    return psutil.Process().memory_info().rss


def argument_parser(description: str | None) -> argparse.ArgumentParser:
    """A parser with the `--json` option that every benchmark has."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the figures here")
    return parser


def write_json(path: Path | None, results: Mapping[str, Any], *packages: str) -> None:
    """Writes four digits of each figure, under the hardware and versions, `packages`' too."""
    if path is not None:
        rounded = json.loads(json.dumps(results), parse_float=lambda x: float(f"{float(x):.4g}"))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps({"machine": describe(*packages), **rounded}, indent=1) + "\n")
