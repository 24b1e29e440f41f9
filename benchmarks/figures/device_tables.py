"""The tables of samples for a device. See tables.py."""

from figures.charts import Results
from figures.tables import markdown, number, times
from torchxb._core.stats import format_bytes

_WAYS = "fetched", "staged", "resident"
_CALLS = "sample(32)", "sample(256)"
_DEFAULT = "triton, fetched"


def devices(results: Results) -> str:
    host, sizes = results["devices"]["host_us"], results["devices"]["bus_bytes"]
    header = [f"Host, `{call}`" for call in host] + [f"Bus, at {int(n):,}" for n in sizes]
    rows = [["SB3", *(f"{number(t['SB3'])} µs" for t in host.values())]]
    rows[0] += [format_bytes(size["SB3"]) for size in sizes.values()]
    for way in _WAYS:
        row = [f"{number(t[way])} µs, {t[way] / t['SB3']:.2f}" for t in host.values()]
        row += [f"{format_bytes(s[way])}, 1/{number(s['SB3'] / s[way])}" for s in sizes.values()]
        rows.append([way.capitalize(), *row])
    return markdown(["", *header], rows)


def gpu_hardware(results: Results) -> str:
    facts = {"device": results["gpu"]["device"]} | results["gpu"]["machine"]
    return "; ".join(f"{name.replace('_', ' ')} {fact}" for name, fact in facts.items()) + "."


def gpu_ways(results: Results) -> str:
    run, rows = results["gpu"]["workloads"]["MsPacman"], []
    for name in run[_CALLS[0]]:
        rows.append([name])
        for call in _CALLS:
            row = run[call][name]
            gain = "" if name == "SB3" else f", {times(row['speedup'], 1)}"
            rows[-1].append(number(row["ready"]) + gain)
            rows[-1] += [
                number(row[part]) if row[part] else "" for part in ("host", "copy", "kernel")
            ]
    parts = [title for call in _CALLS for title in (f"`{call}`", "Host", "Copy", "Kernel")]
    return markdown(["Microseconds", *parts], rows)


def gpu_scenes(results: Results) -> str:
    ways = _DEFAULT, "triton, staged", "triton, resident", "native, decoded"
    rows = [
        [
            name,
            *(" / ".join(times(run[call][way]["speedup"], 1) for call in _CALLS) for way in ways),
        ]
        for name, run in results["gpu"]["workloads"].items()
    ]
    return markdown(["As fast as SB3, at 32 / 256", *ways], rows)


def gpu_training(results: Results) -> str:
    rows = [
        [
            f"{algorithm}, {run['steps']:,} steps",
            name,
            *(number(row[key]) for key in ("wall_seconds", "buffer_seconds")),
            f"`{row['weights']}`",
        ]
        for algorithm, run in results["gpu_training"]["runs"].items()
        for name, row in run["buffers"].items()
    ]
    return markdown(["Run", "Buffer", "Seconds", "In the buffer", "Weights' hash"], rows)


def gpu_headline(results: Results) -> str:
    run, card = results["gpu"]["workloads"]["MsPacman"], results["gpu"]["device"].partition(",")[0]
    small, large = (times(run[call][_DEFAULT]["speedup"], 1) for call in _CALLS)
    return (
        f"On an {card}, until its tensors are ready, MsPacman's `sample(32)` is {small} as fast as "
        f"SB3's, and `sample(256)` {large}."
    )
