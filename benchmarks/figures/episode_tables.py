"""The table of episodes and datasets. See tables.py."""

from figures.charts import Results, number
from figures.tables import markdown
from torchxb._core.stats import format_bytes


def episodes(results: Results) -> str:
    figures, rows = results["episodes"], []

    def add(call: str, twin: str, ours: float, theirs: float, unit: str) -> None:
        shown = format_bytes(ours) if unit == "bytes" else f"{number(ours)} {unit}"
        rows.append([call, shown, f"{ours / theirs:.2f} of {twin}"])

    for size, times in figures["sequences_us"].items():
        call = f"`sample_sequences(16, 64)` after each `add`, {int(size):,} items"
        add(call, "named flags", times["auto"], times["named"], "µs")
    for name, times in figures["loader_us"].items():
        call = f"`Windows` in a `DataLoader`: {name} a batch"
        add(call, "`sample_around`", times["Windows"], times["sample_around"], "µs")
    for items, fills in figures["filling"].items():
        grown, sized = fills["no capacity"], fills["right size"]
        call = f"Filling `TensorBuffer(None)` with {int(items):,} items"
        add(call, "the right size", grown["seconds"] * 1000, sized["seconds"] * 1000, "ms")
        add("Its peak memory", "the right size", grown["peak_bytes"], sized["peak_bytes"], "bytes")
    return markdown(["", "Takes", "Which is"], rows)
