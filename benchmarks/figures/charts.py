"""The charts of the README and of docs/benchmarks.md. report.py draws them."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

from torchxb._core.stats import format_bytes

Results = dict[str, Any]

MEAN = "Mean of the games"
CALLS = ("add", "sample(32)", "sample(256)")
BLUE, GREY = "#1f6fd0", "#9aa0a8"
MARKS = {
    "SB3": ("#3c4046", "|"),
    "torchxb": (BLUE, "o"),
    "cpprb": ("#e08a1e", "s"),
    "sb3-extra lz4": ("#3a9a5c", "^"),
    "sb3-extra zstd": ("#8cc7a1", "v"),
    "TorchRL": ("#b5589b", "D"),
}
# TorchRL has several storages. The benchmark takes its compressing one wherever there are images.
TORCHRL_ON_IMAGES = "TorchRL CompressedListStorage"
LABELS = {"TorchRL": f"{TORCHRL_ON_IMAGES}\n(LazyTensorStorage on vectors)"}
STYLE = {
    "font.size": 9,
    "axes.titlesize": 9.5,
    "axes.titlelocation": "left",
    "axes.spines.top": False,
    "axes.spines.right": False,
    "figure.constrained_layout.use": True,
    "savefig.dpi": 170,
}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 20 else f"{value:.1f}" if value >= 1 else f"{value:.2g}"


def contestants(results: Results) -> list[str]:
    return list(results["peers"]["workloads"][MEAN]["bytes"])


def overview(results: Results) -> Figure:
    """Memory and speed over the Atari games, as bars."""
    mean = results["peers"]["workloads"][MEAN]
    names = sorted(contestants(results), key=mean["bytes"].get)
    sizes = [mean["bytes"][name] * 1e6 for name in names]
    panels = {"Memory for a million transitions": (sizes, format_bytes)}
    for call in CALLS:
        gains = [mean[call]["SB3"] / mean[call][name] for name in names]
        panels[f"{call} speed"] = gains, lambda gain: f"{number(gain)}×"  # noqa: RUF001
    rows = [TORCHRL_ON_IMAGES if name == "TorchRL" else name for name in names]
    figure = Figure((9.6, 2.2))
    grid = figure.subplots(1, len(panels), sharey=True, width_ratios=[1.5, 1, 1, 1])
    for axes, (title, (values, text)) in zip(grid, panels.items(), strict=True):
        bars = axes.barh(rows, values, color=[BLUE if x == "torchxb" else GREY for x in names])
        labels = axes.bar_label(bars, list(map(text, values)), padding=3)
        labels[names.index("torchxb")].set(color=BLUE, weight="bold")
        axes.set(title=title, xticks=[], xlim=(0, 1.28 * max(values)))
        axes.spines["bottom"].set_visible(False)
        axes.tick_params(length=0)
    grid[0].invert_yaxis()
    games = len(results["peers"]["games"])
    note = f"Geometric mean of {games} Atari games, 4x84x84, random policy, one CPU thread."
    figure.supxlabel(f"{note} Speeds are multiples of SB3's.", fontsize=8, color="#555")
    return figure


def workloads(results: Results) -> Figure:
    """Each peer on each workload, as a multiple of SB3."""
    rows = {name: row for name, row in results["peers"]["workloads"].items() if name != MEAN}
    titles = {"bytes": "Times smaller"} | {call: f"{call}, times as fast" for call in CALLS}
    figure = Figure((9, 6.5))
    grid = figure.subplots(1, len(titles), sharey=True)
    for axes, (measure, title) in zip(grid, titles.items(), strict=True):
        axes.axvline(1, color=MARKS["SB3"][0], linewidth=1, label="SB3")
        for name in contestants(results)[1:]:
            gains = [row[measure]["SB3"] / row[measure][name] for row in rows.values()]
            (color, marker), label = MARKS[name], LABELS.get(name, name)
            size, layer = (34, 4) if name == "torchxb" else (16, 3)
            axes.scatter(gains, list(rows), size, color, marker, label=label, zorder=layer)
        axes.set(title=title, xscale="log")
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(color="#e6e8eb")
    grid[0].invert_yaxis()
    handles = grid[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside lower center", ncols=len(MARKS), frameon=False)
    return figure


def codecs(results: Results) -> Figure:
    table = results["codecs"]
    rows = table["codecs"]
    panels = {
        "Resident memory, % of raw": [100 * r["resident_bytes"] / table["raw_bytes"] for r in rows],
        "Seconds to add": [row["add_seconds"] for row in rows],
        "Seconds to read": [row["read_seconds"] for row in rows],
    }
    names = [f"{row['library'].removesuffix('-buffers')} {row['codec']}" for row in rows]
    colors = [BLUE if row["library"] == "torchxb" else GREY for row in rows]
    figure = Figure((9, 3.8))
    grid = figure.subplots(1, len(panels), sharey=True)
    for axes, (title, values) in zip(grid, panels.items(), strict=True):
        axes.scatter(values, names, color=colors, zorder=3)
        for name, value in zip(names, values, strict=True):
            axes.annotate(number(value), (value, name), (6, -3), textcoords="offset points")
        axes.set(title=title, xscale="log", xlim=(min(values) / 1.5, max(values) * 4))
        axes.xaxis.set_major_formatter("{x:g}")
        axes.xaxis.set_minor_formatter(NullFormatter())
        axes.grid(axis="x", color="#e6e8eb")
    grid[0].invert_yaxis()
    return figure


def training(results: Results) -> Figure:
    runs = results["training"]["runs"]
    figure = Figure((9, 1.5))
    grid = figure.subplots(1, len(runs), sharey=True)
    for axes, (algorithm, run) in zip(grid, runs.items(), strict=True):
        rows = run["buffers"]
        seconds = [row["buffer_seconds"] for row in rows.values()]
        bars = axes.barh(
            list(rows), seconds, color=[BLUE if x == "torchxb" else GREY for x in rows]
        )
        texts = [f"{r['buffer_seconds']:.2f} s of {r['wall_seconds']:.1f}" for r in rows.values()]
        axes.bar_label(bars, texts, padding=3)
        title = f"{algorithm}, {run['steps']:,} steps: the buffer's seconds"
        axes.set(title=title, xticks=[], xlim=(0, 1.35 * max(seconds)))
        axes.spines["bottom"].set_visible(False)
        axes.tick_params(length=0)
    grid[0].invert_yaxis()
    return figure


def growth(results: Results) -> Figure:
    rows = results["growth"]["sizes"]
    titles = {"bytes": "Memory"} | {call: f"{call}, µs" for call in CALLS}
    sizes = sorted({row["transitions"] for row in rows})
    figure = Figure((9, 2.4))
    grid = figure.subplots(1, len(titles))
    for axes, (measure, title) in zip(grid, titles.items(), strict=True):
        for name in ("SB3", "torchxb"):
            points = [(row["transitions"], row[measure]) for row in rows if row["library"] == name]
            axes.plot(*zip(*points, strict=True), "o-", color=MARKS[name][0], label=name)
        axes.set(title=title, xscale="log")
        axes.set_xticks(sizes, [f"{size:,}" for size in sizes], fontsize=8)
        if measure == "bytes":
            axes.set_yscale("log")
            axes.yaxis.set_major_formatter(FuncFormatter(lambda size, _: format_bytes(size)))
        else:
            axes.set_ylim(0, 1.15 * max(row[measure] for row in rows))
        axes.minorticks_off()
    handles = grid[0].get_legend_handles_labels()
    figure.legend(*handles, loc="outside right center", frameon=False)
    figure.supxlabel("Transitions in the buffer", fontsize=9)
    return figure


def draw_all(results: Results, folder: Path) -> None:
    folder.mkdir(exist_ok=True)
    with rc_context(STYLE):
        for chart in (overview, workloads, codecs, training, growth):
            chart(results).savefig(folder / f"{chart.__name__}.png", metadata={"Software": None})
