"""The tables of large files. See tables.py."""

from figures.charts import Results
from figures.tables import markdown, number
from torchxb._core.stats import format_bytes


def disk_opening(results: Results) -> str:
    figures, rows = results["disk"]["opening"], []
    for name, label in ("verified", "`verify=True`"), ("unverified", "`verify=False`"):
        first, cold = figures[name], figures[name]["cold"]
        rows.append(
            [
                label,
                f"{first['seconds']:.2f} s, {format_bytes(first['bytes_read'])}",
                f"{number(cold['microseconds'] / 1000)} ms, {format_bytes(cold['bytes_read'])}",
            ]
        )
    size = f"A cold file of {format_bytes(figures['file_bytes'])}"
    return markdown([size, "From `load` to the first batch", "A cold `sample(256)`"], rows)


def disk_saving(results: Results) -> str:
    figures = results["disk"]["saving"]
    rows = [
        ["`save`, on another thread", f"{figures['save_seconds']:.1f} s"],
        ["The longest `add` meanwhile", f"{number(figures['longest_add_seconds'] * 1000)} ms"],
    ]
    return markdown([f"{format_bytes(figures['file_bytes'])} of MsPacman", ""], rows)
