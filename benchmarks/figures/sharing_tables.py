"""The table of a buffer that several processes share. See tables.py."""

from figures.charts import Results
from figures.tables import markdown, number


def sharing(results: Results) -> str:
    found = results["sharing"]
    figures = {
        "Items a second from one actor, beside a queue": found["items_a_second"],
        "Bytes an item, at one step a call, beside a local buffer": found["bytes_an_item"],
    }
    for call, times in found["owner_microseconds"].items():
        figures[f"The owner's `{call}` in µs, beside an unshared buffer's"] = times
    rows = []
    for name, both in figures.items():
        other, shared = both.values()
        rows.append([name, number(shared), number(other), f"{shared / other:.2f}"])
    return markdown(["", "Shared", "The other", "Ratio"], rows)
