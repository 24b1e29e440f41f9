"""What a sample costs on its way to a device, beside SB3's.

    python benchmarks/benchmark_devices.py [--device cuda] [--json results.json]

It needs no emulator: 500 recorded steps of MsPacman are played again and again, and stored anew
each time. With no GPU it measures only the host's part and the bytes that would be uploaded.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch
from stable_baselines3.common import buffers as stock

import torchxb.sb3
from harness.measure import argument_parser, in_fresh_process, steady_timing, take_turns, write_json
from harness.workload import GAME_STEPS, N_ENVS, Playback, recording, stacked, transitions
from torchxb._delivery.device.choice import survey
from torchxb._delivery.device.route import Staged

SMALL_RECORDING = Path(__file__).resolve().parent / "data" / "MsPacman-4x500.npz"
BATCH, TIMED_CAPACITY, COUNTED_CAPACITY = 256, 20_000, 40_000


def filled(path: Path, capacity: int, makers: dict[str, Callable[..., Any]]) -> dict[str, Any]:
    playback = Playback(path)
    env = stacked(playback)

    def endless() -> Iterator[tuple[Any, ...]]:
        while True:
            yield from transitions(env, len(playback.data["dones"]))

    spaces = env.observation_space, env.action_space
    buffers = {name: make(capacity, *spaces, n_envs=N_ENVS) for name, make in makers.items()}
    for transition in islice(endless(), capacity // N_ENVS):
        for buffer in buffers.values():
            buffer.add(*transition)
    return buffers


class HostPart(torchxb.sb3.ReplayBuffer):
    """Its `sample` does all that a device's does on the host, and stops short of the upload."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, device="meta", backend="torch", **options)

    def _tensors(self, batch: list[Any]) -> list[Any]:
        self.staged: Staged = self._store.delivery._route_to(self.device).stage(batch)
        for mirror, update in self.staged.updates:
            mirror._head = update.head
        return batch

    def upload_bytes(self) -> int:
        self.sample(BATCH)
        return self.staged.staging.used


HOST_PARTS = {f"storage={s}": partial(HostPart, storage=s) for s in ("host", "device")}


def count_bytes(path: Path) -> dict[str, float]:
    """The mean upload, once a mirror has caught up. SB3 uploads each tensor of its sample."""
    sb3 = filled(path, BATCH, {"sb3": partial(stock.ReplayBuffer, device="cpu")})["sb3"]
    sizes = {"sb3": float(sum(tensor.nbytes for tensor in sb3.sample(BATCH)[:5]))}
    for name, buffer in filled(path, COUNTED_CAPACITY, HOST_PARTS).items():
        sizes[name] = float(np.mean([buffer.upload_bytes() for _ in range(101)][1:]))
    return sizes


def time_host(path: Path, fresh_pages: bool) -> dict[str, float]:
    steady_timing(fresh_pages)
    makers = {"sb3": partial(stock.ReplayBuffer, device="cpu"), **HOST_PARTS}
    buffers = filled(path, TIMED_CAPACITY, makers)
    # SB3's turn empties the caches, so each of the others gets one just before its own.
    times = {}
    for name in HOST_PARTS:
        times[name] = take_turns({n: partial(buffers[n].sample, BATCH) for n in ("sb3", name)}, 200)
    return {"sb3": times["storage=host"]["sb3"]} | {name: times[name][name] for name in times}


def time_device(path: Path, device: torch.device) -> dict[str, float]:
    """From the call until the tensors are ready."""
    ours = partial(torchxb.sb3.ReplayBuffer, device=device)
    makers = {"sb3": partial(stock.ReplayBuffer, device=device)}
    makers["decoded on the host"] = partial(ours, backend="native")
    makers["the defaults"] = ours
    for backend, problem in survey(device).items():
        if problem:
            print(f"Leaving out {backend}: {problem}")
            continue
        codec = "lz4" if backend == "nvcomp" else "rle"
        for storage in ("host", "device"):
            label = f"{backend}, {codec}, storage={storage}"
            makers[label] = partial(ours, backend=backend, codec=codec, storage=storage)

    def until_ready(buffer: Any) -> None:
        buffer.sample(BATCH)
        getattr(torch, device.type).synchronize(*[device] * (device.type == "cuda"))

    buffers = filled(path, TIMED_CAPACITY, makers)
    return take_turns({name: partial(until_ready, b) for name, b in buffers.items()}, 100)


def report(title: str, figures: dict[str, float]) -> dict[str, float]:
    print(title)
    for name, figure in figures.items():
        print(f"  {name:32} {figure:12,.0f}   1/{figures['sb3'] / figure:.1f} of SB3's", flush=True)
    return figures


def main() -> None:
    parser = argument_parser(__doc__)
    found = next((name for name in ("cuda", "mps") if getattr(torch, name).is_available()), None)
    parser.add_argument("--device", default=found, help="by default CUDA or MPS, if there is one")
    parser.add_argument("--emulator", action="store_true", help="play 10,000 distinct steps")
    args = parser.parse_args()
    steady_timing()
    np.random.seed(0)
    path = recording("MsPacman", N_ENVS, GAME_STEPS) if args.emulator else SMALL_RECORDING

    results: dict[str, Any] = {"recording": path.name}
    results["upload_bytes"] = report(f"Bytes uploaded for sample({BATCH})", count_bytes(path))
    results["host_us"] = report("Microseconds to plan and pack it", time_host(path, False))
    faulting = in_fresh_process(time_host, path, True)
    results["host_us_fresh_pages"] = report("The same, with fresh pages for each batch", faulting)
    if args.device:
        device = torch.device(args.device)
        results["device"] = (
            torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        )
        results["ready_us"] = report(f"Microseconds until on {device}", time_device(path, device))
    else:
        print("There is no GPU here, so decoding on one was not timed.")
    write_json(args.json, results)


if __name__ == "__main__":
    main()
