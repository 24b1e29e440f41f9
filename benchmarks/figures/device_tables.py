"""The tables of samples for a device. See tables.py."""

from figures.charts import Results
from figures.tables import markdown, number
from torchxb._core.stats import format_bytes

_WAYS = "fetched", "staged", "resident"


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
