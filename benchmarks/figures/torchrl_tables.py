"""The table of TorchRL's single steps. See tables.py."""

from figures.charts import Results, number
from figures.tables import markdown, times


def torchrl_steps(results: Results) -> str:
    calls = results["torchrl_steps"]["microseconds"]
    rows = [[name, *map(number, t.values()), times(*t.values())] for name, t in calls.items()]
    header = ["`extend` of one step, µs", "`LazyTensorStorage`", "`CompressedStorage`", "Gain"]
    return markdown(header, rows)
