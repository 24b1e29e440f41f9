"""What a sample for a GPU costs the host, and how many bytes cross the bus. It needs no GPU.

    python benchmarks/benchmark_devices.py [--emulator] [--json results.json]

Without --emulator, 500 recorded steps of MsPacman are played again and again, and stored anew each
time. benchmark_gpu.py times a real device.
"""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import islice, product
from pathlib import Path
from typing import Any

import numpy as np
from stable_baselines3.common import buffers as stock

import torchxb.sb3
from harness.measure import argument_parser, steady_timing, take_turns, write_json
from harness.workload import GAME_STEPS, N_ENVS, Playback, recording, stacked, transitions
from torchxb._delivery.device.link import Link
from torchxb._delivery.device.pinning import Pinner
from torchxb._delivery.device.route import Route
from torchxb_kernels import native
from torchxb_kernels.device import Fetch, Kernels

SMALL_RECORDING = Path(__file__).resolve().parent / "data" / "MsPacman-4x500.npz"
BATCHES, TIMED_CAPACITY, COUNTED_CAPACITIES = (32, 256), 20_000, (40_000, 1_000_000)
WAYS = "fetched", "staged", "resident"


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


class Stubs(Pinner):
    """Stands in for a GPU that can read all host memory, and whose kernels do nothing."""

    def is_readable(self, address: int) -> bool:
        return True

    def kernels(self, codec: str) -> Kernels:
        return Kernels(lambda *_: None, reaches_any_tensor=True, fetch=self.fetch())

    def fetch(self) -> Fetch:
        return lambda *_: None


class NoUpload(Link):
    def send_page(self, *_: Any) -> None:
        """On a GPU this only queues a copy."""


def stub_route(buffer: Any, way: str) -> Route:
    """Makes the buffer's samples do all that the host does for CUDA. Their values are garbage."""
    stubs, delivery = Stubs(None, is_wanted=False), buffer._store.delivery
    route = Route(NoUpload(buffer.device, stubs), native, stubs, way == "resident", in_epochs=False)
    route.may_fetch = way == "fetched"
    delivery.route_to(buffer.device)
    delivery._route = route
    return route


def count_bytes(path: Path, capacity: int) -> dict[str, float]:
    """The mean for sample(256), once a mirror has caught up. SB3 uploads each tensor it samples."""
    sb3 = filled(path, 256, {"SB3": partial(stock.ReplayBuffer, device="cpu")})["SB3"]
    sizes = {"SB3": float(sum(tensor.nbytes for tensor in sb3.sample(256)[:5]))}
    buffer = filled(path, capacity, {"": partial(torchxb.sb3.ReplayBuffer, device="cpu")})[""]
    for way in WAYS:
        route = stub_route(buffer, way)
        sent = [buffer.sample(256) and route.bytes_sent for _ in range(101)]
        sizes[way] = float(np.mean(sent[1:]))
    return sizes


def time_host(path: Path) -> dict[str, dict[str, float]]:
    makers: dict[str, Any] = {"SB3": stock.ReplayBuffer, "ours": torchxb.sb3.ReplayBuffer}
    buffers = filled(path, TIMED_CAPACITY, {n: partial(m, device="cpu") for n, m in makers.items()})
    results: dict[str, dict[str, float]] = {f"sample({batch})": {} for batch in BATCHES}
    for way, (batch, row) in product(WAYS, zip(BATCHES, results.values(), strict=True)):
        stub_route(buffers["ours"], way)
        # SB3's turn empties the caches, so each way takes turns with it alone.
        times = take_turns({n: partial(b.sample, batch) for n, b in buffers.items()}, 300)
        row[way] = times["ours"] * row.setdefault("SB3", times["SB3"]) / times["SB3"]
    return results


def report(title: str, figures: dict[str, float]) -> dict[str, float]:
    print(title)
    for name, figure in figures.items():
        print(f"  {name:24} {figure:12,.0f}   1/{figures['SB3'] / figure:.1f} of SB3's", flush=True)
    return figures


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--emulator", action="store_true", help="play 10,000 distinct steps")
    parser.add_argument("--capacities", type=int, nargs="*", default=COUNTED_CAPACITIES)
    args = parser.parse_args()
    steady_timing()
    np.random.seed(0)
    path = recording("MsPacman", N_ENVS, GAME_STEPS) if args.emulator else SMALL_RECORDING

    results: dict[str, Any] = {"recording": path.name, "host_us": time_host(path), "bus_bytes": {}}
    for call, times in results["host_us"].items():
        report(f"The host's microseconds for {call}", times)
    for capacity in args.capacities:
        title = f"Bytes across the bus for sample(256), at a capacity of {capacity:,}"
        results["bus_bytes"][capacity] = report(title, count_bytes(path, capacity))
    write_json(args.json, results)


if __name__ == "__main__":
    main()
