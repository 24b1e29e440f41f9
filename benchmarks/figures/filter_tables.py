"""The tables of benchmark_filters.py and benchmark_cores.py. See tables.py."""

from statistics import geometric_mean

from figures.charts import Results
from figures.tables import markdown, number

_SIZES = "raw", "zstd/3", "blosc2", "torchxb"


def _sizes_and_times(rows: Results, mark: str, label: str) -> str:
    ratios = {
        name: (row["torchxb"] / row[mark], row["sample"] / row["np.take"])
        for name, row in rows.items()
    }
    lines = [
        [name, row["filter"] or "", *(number(row[size]) for size in _SIZES)]
        + [f"{ratio:.2f}" for ratio in ratios[name]]
        for name, row in rows.items()
    ]
    means = [f"**{geometric_mean(column):.2f}**" for column in zip(*ratios.values(), strict=True)]
    header = ["Bytes an item", "Filter", "Raw", *_SIZES[1:], label, "`sample(256)` over `np.take`"]
    return markdown(header, [*lines, ["**Mean**", *[""] * 5, *means]], text_columns=2)


def float_images(results: Results) -> str:
    return _sizes_and_times(results["filters"]["images"], "8-bit", "Over the 8-bit picture")


def other_tensors(results: Results) -> str:
    return _sizes_and_times(results["filters"]["others"], "zstd/3", "Over zstd/3")


def second_thread(results: Results) -> str:
    scenes, ways = results["cores"]["scenes"], ("one thread", "threads", "cpprb")
    calls = "sample(32)", "sample(256)"
    columns = {name: [row[c][way] for c in calls for way in ways] for name, row in scenes.items()}
    columns["**Mean**"] = [geometric_mean(times) for times in zip(*columns.values(), strict=True)]
    header = [text for call in calls for text in (f"`{call}`, one thread", "Two", "cpprb")]
    return markdown(["µs", *header], [[name, *map(number, row)] for name, row in columns.items()])


def cameras(results: Results) -> str:
    times = {
        n: (row["one thread"], row["threads"]) for n, row in results["cores"]["cameras"].items()
    }
    rows = [
        [name, number(one / 1000), number(two / 1000), f"{one / two:.2f}x"]
        for name, (one, two) in times.items()
    ]
    return markdown(["`extend` of 256 cameras, ms", "One thread", "Two", "As fast"], rows)
