"""Rewrites the manual's tables of figures, and redraws its charts, from benchmarks/results.

python benchmarks/report.py
"""

import json
import re
from importlib import import_module
from pathlib import Path

from figures import charts, tables
from figures.charts import CALLS, MEAN, Results
from harness.measure import BENCHMARKS, RESULTS

ROOT = Path(__file__).resolve().parents[1]
PAGES = [ROOT / "README.md", ROOT / "docs" / "benchmarks.md", ROOT / "docs" / "ray.md"]


def load() -> Results:
    """Each benchmark's results by name, with the games' geometric mean as one more workload."""
    results = {name: json.loads((RESULTS / f"{name}.json").read_text()) for name in BENCHMARKS}
    workloads, games = results["peers"]["workloads"], results["peers"]["games"]
    rows = {game: workloads[game] for game in games}
    results["peers"]["workloads"] = rows | {MEAN: tables.mean_of(rows.values())} | workloads
    return results


def block(name: str, results: Results) -> str:
    if name in CALLS:
        return tables.speed(results, name)
    files = sorted(Path(tables.__file__).parent.glob("*tables.py"))
    modules = [import_module(f"figures.{file.stem}") for file in files]
    return next(getattr(module, name) for module in modules if hasattr(module, name))(results)


def filled(page: Path, results: Results) -> str:
    """The page, with what stands between `<!-- NAME -->` and `<!-- end -->` made anew."""
    return re.sub(
        r"<!-- (\S+) -->\n.*?<!-- end -->",
        lambda found: f"<!-- {found[1]} -->\n\n{block(found[1], results)}\n\n<!-- end -->",
        page.read_text(encoding="utf-8"),
        flags=re.DOTALL,
    )


def main() -> None:
    results = load()
    for page in PAGES:
        page.write_text(filled(page, results), encoding="utf-8")
    charts.draw_all(results, ROOT / "docs" / "charts")


if __name__ == "__main__":
    main()
