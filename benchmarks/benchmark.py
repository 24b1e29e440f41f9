"""Runs the benchmarks of docs/benchmarks.md at full size, then redraws its tables and charts.

    python benchmarks/benchmark.py                  # all of them; leave the machine otherwise idle
    python benchmarks/benchmark.py peers growth

Each is also a script of its own, such as benchmark_peers.py, with options for a quicker look.
"""

import argparse
import subprocess
import sys
from pathlib import Path
from time import perf_counter

from harness.measure import BENCHMARKS, RESULTS

HERE = Path(__file__).resolve().parent
OPTIONS = {"devices": ["--emulator"]}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", default=BENCHMARKS, help=", ".join(BENCHMARKS))
    names = parser.parse_args().names
    if unknown := set(names) - set(BENCHMARKS):
        parser.error(f"no benchmark {min(unknown)!r}: use any of {', '.join(BENCHMARKS)}")
    for name in names:
        start = perf_counter()
        script, results = HERE / f"benchmark_{name}.py", RESULTS / f"{name}.json"
        subprocess.run(
            [sys.executable, script, *OPTIONS.get(name, ()), "--json", results], check=True
        )
        print(f"{name} took {perf_counter() - start:.0f} s\n", flush=True)
    subprocess.run([sys.executable, HERE / "report.py"], check=True)


if __name__ == "__main__":
    main()
