"""A mapped file and a `directory` beside memory; opening and sharing a large file; a busy save.

    python benchmarks/benchmark_disk.py --folder /scratch

It runs on Linux, and needs twice `--gigabytes` on the folder's disk.
"""

import ctypes
import os
import tempfile
import threading
from functools import partial
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from time import perf_counter, sleep
from typing import Any

import numpy as np
import psutil

from harness.items import Items, batches_of
from harness.measure import argument_parser, microseconds, steady_timing, take_turns, write_json
from harness.workload import N_ENVS, RECORDINGS
from torchxb import TensorBuffer
from torchxb._io import archive

WORKLOADS = {"MsPacman": 2000, "Crafter": 1000}  # The steps that are repeated to fill a buffer.
WORKERS = 4
BATCH = 256
SAVED_BYTES = 1e9
_MADV_PAGEOUT = 21


def filled(batches: list[Items], items: int, **options: Any) -> TensorBuffer:
    buffer, endless = TensorBuffer(items, streams=N_ENVS, seed=0, **options), cycle(batches)
    while len(buffer) < items:
        buffer.extend(next(endless))
    return buffer


def write_large(batches: list[Items], file_bytes: float, path: Path) -> None:
    """Saves a short buffer many times over as one, which is far quicker than encoding as much."""
    items = sum(len(batch["done"]) for batch in batches)
    filled(batches, items).save(path)
    state, times = archive.read(path), max(round(file_bytes / path.stat().st_size), 1)
    state["capacity"] = state["inserted"] = items * times
    steps = {}  # For each field, how far the references of each repeat are moved.
    for label, field in state["fields"].items():
        *full, last = field["pages"]
        pages, shift = [*full, np.pad(last, (0, (1 << field["shift"]) - len(last)))], field["shift"]
        moves = np.arange(times) * field["numbers"][-1]
        steps[label] = moves << shift
        field |= {"capacity": items * times, "head": field["head"] + steps[label][-1]}
        field["numbers"] = np.add.outer(moves, field["numbers"]).ravel()
        field |= {"pages": [*(pages * times)[:-1], last], "uses": np.tile(field["uses"], times)}
    for column in state["columns"].values():
        rows = np.concatenate([column["rows"].array] * times)
        if column["field"] is not None:
            rows += np.repeat(steps[column["field"]], items)
        column["rows"] = archive.Padded(rows, len(rows))
    path.unlink()
    archive.write(path, state)


def bytes_read() -> int:
    return int(psutil.Process().io_counters().read_bytes)


def evict(folder: Path) -> None:
    """Drops from the page cache the files in the folder that this process has mapped.

    `posix_fadvise` passes over mapped pages, and a directory's files have no names to open.
    """
    libc = ctypes.CDLL(None)
    for line in Path("/proc/self/maps").read_text().splitlines():
        if f"{folder}/" in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            extent = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            libc.msync(*extent, 4)  # MS_SYNC, since only clean pages can be dropped.
            libc.madvise(*extent, _MADV_PAGEOUT)
    for path in folder.iterdir():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def cold(buffer: TensorBuffer, folder: Path) -> dict[str, float]:
    """The first batch after an eviction, and how much it read from the disk."""
    times, reads = [], []
    for _ in range(3):
        evict(folder)
        before = bytes_read()
        times.append(microseconds(buffer.sample, BATCH))
        reads.append(bytes_read() - before)
    return {"microseconds": median(times), "bytes_read": median(reads)}


def measure_sampling(batches: list[Items], items: int, folder: Path, rounds: int) -> dict[str, Any]:
    buffers = {
        "memory": filled(batches, items),
        "directory": filled(batches, items, directory=folder),
    }
    buffers["memory"].save(folder / "sampled")
    buffers["mapped"] = TensorBuffer.load(folder / "sampled", mmap=True)
    for seed, buffer in enumerate(buffers.values()):
        buffer.seed(seed)
    warm = take_turns({name: partial(b.sample, BATCH) for name, b in buffers.items()}, rounds)
    writers = {name: (buffers[name], cycle(batches)) for name in ("memory", "directory")}
    extend = take_turns({name: partial(_extend, *writers[name]) for name in writers}, rounds // 10)
    return {
        "items": items,
        "file_bytes": (folder / "sampled").stat().st_size,
        "warm": warm,
        "extend": {name: time / len(batches[0]["done"]) for name, time in extend.items()},
        "cold": {name: cold(buffers[name], folder) for name in ("mapped", "directory")},
    }


def _extend(buffer: TensorBuffer, batches: Any) -> None:
    buffer.extend(next(batches))


def measure_opening(folder: Path) -> dict[str, Any]:
    """From a cold disk to the first batch, with and without `verify`, and then more batches."""
    figures: dict[str, Any] = {"file_bytes": (folder / "large").stat().st_size}
    for name, verify in ("unverified", False), ("verified", True):
        evict(folder)
        start, before = perf_counter(), bytes_read()
        buffer = TensorBuffer.load(folder / "large", mmap=True, verify=verify)
        buffer.sample(BATCH)
        first = {"seconds": perf_counter() - start, "bytes_read": bytes_read() - before}
        figures[name] = first | {"cold": cold(buffer, folder)}
    return figures


def measure_saving(batches: list[Items], file_bytes: float, folder: Path) -> dict[str, float]:
    """An `add` every millisecond, while another thread saves the buffer."""
    write_large(batches, file_bytes, folder / "first")
    buffer = TensorBuffer.load(folder / "first")
    (folder / "first").unlink()
    items = (
        {k: v[at] for k, v in b.items()} for b in cycle(batches) for at in range(len(b["done"]))
    )
    for _ in range(100):
        buffer.add(next(items))
    saving, waits = threading.Thread(target=buffer.save, args=[folder / "saved"]), []
    start = last = perf_counter()
    saving.start()
    while saving.is_alive():  # The time between two adds also counts any wait for the GIL.
        buffer.add(next(items))
        waits.append(perf_counter() - last)
        sleep(0.001)
        last += waits[-1] + 0.001
    return {
        "file_bytes": (folder / "saved").stat().st_size,
        "save_seconds": perf_counter() - start,
        "longest_add_seconds": max(waits),
    }


def worker(connection: Any) -> None:
    """Has its imports by now. It times all from receiving the buffer to the first batch."""
    steady_timing(fresh_pages=True)
    before = _private_bytes()
    connection.send(None)
    connection.poll(None)
    start = perf_counter()
    buffer = connection.recv()
    buffer.sample(BATCH)
    seconds = perf_counter() - start
    buffer.seed(os.getpid())
    for _ in range(200):
        buffer.sample(BATCH)
    connection.send({"seconds": seconds, "private_bytes": _private_bytes() - before})
    connection.recv()


def _private_bytes() -> int:
    """What is resident and backed by no file, which includes copied pages of a mapping."""
    memory = psutil.Process().memory_info()
    return int(memory.rss - memory.shared)


def measure_workers(folder: Path) -> dict[str, float]:
    start = perf_counter()
    buffer = TensorBuffer.load(folder / "large", mmap=True)
    load_seconds = perf_counter() - start

    context = get_context("spawn")
    pipes = [context.Pipe() for _ in range(WORKERS)]
    processes = [context.Process(target=worker, args=[end], daemon=True) for _, end in pipes]
    for process, (_, end) in zip(processes, pipes, strict=True):
        process.start()
        end.close()
    for pipe, _ in pipes:
        pipe.recv()
    sending = [microseconds(pipe.send, buffer) / 1e6 for pipe, _ in pipes]
    reports = [pipe.recv() for pipe, _ in pipes]
    for process, (pipe, _) in zip(processes, pipes, strict=True):
        pipe.send(None)
        process.join()
    return {
        "items": len(buffer),
        "file_bytes": (folder / "large").stat().st_size,
        "load_seconds": load_seconds,
        "send_seconds": max(sending),
        **{name: max(report[name] for report in reports) for name in reports[0]},
    }


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--folder", type=Path, default=RECORDINGS.parent, help="on a real disk")
    parser.add_argument("--gigabytes", type=float, default=4, help="the large file's size")
    parser.add_argument("--items", type=int, default=200_000, help="of the buffers that are timed")
    parser.add_argument("--rounds", type=int, default=300)
    args = parser.parse_args()
    steady_timing()
    batches = {name: list(batches_of(name, steps, 50)) for name, steps in WORKLOADS.items()}
    results: dict[str, Any] = {"sampling": {}}
    for name in batches:
        with tempfile.TemporaryDirectory(dir=args.folder.resolve()) as folder:
            figures = measure_sampling(batches[name], args.items, Path(folder), args.rounds)
        results["sampling"][name] = figures
        print(name, figures, flush=True)
    with tempfile.TemporaryDirectory(dir=args.folder.resolve()) as folder:
        write_large(batches["MsPacman"], args.gigabytes * 1e9, Path(folder) / "large")
        results["opening"] = measure_opening(Path(folder))
        results["workers"] = measure_workers(Path(folder))
        results["saving"] = measure_saving(batches["MsPacman"], SAVED_BYTES, Path(folder))
    for name in "opening", "workers", "saving":
        print(name, results[name])
    write_json(args.json, results)


if __name__ == "__main__":
    main()
