"""The table of the slowest writes. See tables.py."""

from figures.charts import Results
from figures.tables import markdown, number
from torchxb._core.stats import format_bytes

_CASES = {
    "latents": "`update` of 64 latent states",
    "add": "`extend` of 64 MsPacman items, in 4,096 streams",
    "update": "`update` of 64 of those",
    "refusals": "`add` that the budget refuses, at 10,000,000 items",
}


def pauses(results: Results) -> str:
    rows = []
    for case, label in _CASES.items():
        figures = results["pauses"][case]
        times = [f"{number(figures[name])} ms" for name in ("mean_ms", "slowest_ms")]
        sizes = ["", ""]
        if "peak" in figures:
            sizes = [format_bytes(figures["bytes"]), f"{figures['peak']:.2f}"]
        rows.append([label, *times, *sizes])
    return markdown(["", "Mean", "Slowest", "When new", "Peak over that"], rows)
