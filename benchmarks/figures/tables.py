"""The tables that compare torchxb with its peers. Each function fills the block of its name."""

from collections.abc import Iterable, Sequence
from statistics import geometric_mean

from figures.charts import CALLS, MEAN, Results, contestants, number
from torchxb._core.stats import format_bytes

SCENES_MEAN = "Mean of the scenes"


def mean_of(workloads: Iterable[Results]) -> Results:
    rows = list(workloads)
    return {
        measure: {who: geometric_mean(row[measure][who] for row in rows) for who in figures}
        for measure, figures in rows[0].items()
    }


def markdown(header: Sequence[str], rows: Iterable[Sequence[str]], text_columns: int = 1) -> str:
    rule = ["---"] * text_columns + ["--:"] * (len(header) - text_columns)
    lines = [[f"**{x}**" for x in row] if row[0] in (MEAN, SCENES_MEAN) else row for row in rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in [header, rule, *lines])


def times(theirs: float, ours: float) -> str:
    return f"{number(theirs / ours)}x"


def summary(results: Results) -> str:
    workloads, games = results["peers"]["workloads"], results["peers"]["games"]
    pair = workloads["MsPacman"], workloads[MEAN]

    def gain(label: str, measure: str, other: str, ours: str = "torchxb") -> list[str]:
        return [label, *(times(w[measure][other], w[measure][ours]) for w in pair)]

    rows = [gain("Smaller than SB3", "bytes", "SB3")]
    rows += [gain(f"`{call}`, as fast as SB3", call, "SB3") for call in CALLS]
    rows += [gain(f"`{call}`, as fast as cpprb", call, "cpprb") for call in CALLS[1:]]
    rows += [
        [f"`{call}`, as a share of the floor's speed"]
        + [f"{w[call]['floor'] / w[call]['torchxb']:.0%}" for w in pair]
        for call in CALLS[1:]
    ]
    two_threads = "`sample(1024)` on two threads, as fast as on one"
    rows.append(gain(two_threads, "sample(1024)", "1 thread", "2 threads"))
    rows.append(
        ["The same, as a share of the floor's speed"]
        + [f"{w['sample(1024)']['floor'] / w['sample(1024)']['2 threads']:.0%}" for w in pair]
    )
    return markdown(["torchxb", "MsPacman", f"Mean of {len(games)} games"], rows)


def fresh_pages(results: Results) -> str:
    kept, fresh = results["peers"]["workloads"]["MsPacman"], results["peers"]["fresh_pages"]
    rows = [
        [f"`{call}`", label, number(t["SB3"]), number(t["torchxb"]), times(t["SB3"], t["torchxb"])]
        for call in fresh
        for label, t in (("keeps memory", kept[call]), ("returns it", fresh[call]))
    ]
    return markdown(["MsPacman", "The allocator", "SB3, µs", "torchxb, µs", "As fast"], rows, 2)


def memory(results: Results) -> str:
    peers, names = results["peers"], contestants(results)
    rows = [
        [name, *(number(w["bytes"][who]) for who in names)]
        for name, w in peers["workloads"].items()
    ]
    others = [peers["workloads"][g] for g in peers["games"] if g not in ("MsPacman", "Pong")]
    agent = peers["agent"]
    return (
        f"{markdown(['Bytes a transition', *names], rows)}\n\n"
        f"Without MsPacman and Pong, torchxb's mean is "
        f"{number(mean_of(others)['bytes']['torchxb'])} bytes.\n\n"
        f"The policy is random everywhere but in MsPacman-trained. That agent had "
        f"{agent['training_steps']:,} steps of PPO on the console's RAM, and scores "
        f"{agent['trained']['mean_score']:.0f} (the mean of {agent['trained']['games']} games) "
        f"where the random policy scores {agent['random']['mean_score']:.0f} "
        f"({agent['random']['games']} games)."
    )


def speed(results: Results, call: str) -> str:
    names = contestants(results)[1:]
    header = [f"`{call}`", "SB3, µs", *names] + ["Share of the floor"] * (call != "add")
    rows = []
    for name, workload in results["peers"]["workloads"].items():
        taken = workload[call]
        row = [name, number(taken["SB3"]), *(times(taken["SB3"], taken[x]) for x in names)]
        rows.append(row + ([f"{taken['floor'] / taken['torchxb']:.0%}"] if call != "add" else []))
    return markdown(header, rows)


def scenes(results: Results) -> str:
    """Each colour scene beside SB3, with the geometric mean and the worst of each column."""
    workloads = results["peers"]["workloads"]
    gains = {
        name: [workloads[name][m]["SB3"] / workloads[name][m]["torchxb"] for m in ("bytes", *CALLS)]
        for name in results["peers"]["scenes"]
    }
    columns = list(zip(*gains.values(), strict=True))
    gains |= {SCENES_MEAN: list(map(geometric_mean, columns)), "Worst": list(map(min, columns))}
    rows = [
        [name, *(f"{gain:.{1 if gain < 10 else 0}f}x" for gain in row)]
        for name, row in gains.items()
    ]
    return markdown(["Beside SB3", "Smaller", *(f"`{call}`, as fast" for call in CALLS)], rows)


def pictures(results: Results) -> str:
    sizes = results["pictures"]["scenes"]
    names = ["raw", "PNG", "WebP", "torchxb"]
    header = ["Bytes", "A raw frame", "As PNG", "As lossless WebP", "A transition in torchxb"]
    rows = [[scene, *(number(row[name]) for name in names)] for scene, row in sizes.items()]
    rows.append(
        [SCENES_MEAN, *(number(geometric_mean(row[n] for row in sizes.values())) for n in names)]
    )
    noisy = results["pictures"]["noisy"]
    rows += [[scene, *(number(row[name]) for name in names)] for scene, row in noisy.items()]
    return markdown(header, rows)


def losses(results: Results) -> str:
    rows = []
    for name, workload in results["peers"]["workloads"].items():
        cells = []
        for measure in ("bytes", *CALLS):
            figures = workload[measure]
            best = min(contestants(results), key=figures.get)
            lead = figures["torchxb"] / figures[best]
            cells.append(f"{best}, {lead:.1f}x" if lead > 1.05 else "")
        if any(cells):
            rows.append([name, *cells])
    return markdown(["Workload", "Memory", *(f"`{call}`" for call in CALLS)], rows, text_columns=5)


def codecs(results: Results) -> str:
    raw, rows = results["codecs"]["raw_bytes"], []
    for row in results["codecs"]["codecs"]:
        shares = [f"{row[name] / raw:.1%}" for name in ("counted_bytes", "resident_bytes")]
        taken = number(row["add_seconds"]), number(row["read_seconds"])
        rows.append(
            [row["library"], f"`{row['codec']}`", *shares, *taken, f"{row['transitions']:,}"]
        )
    header = ["Library", "Codec", "Counted", "Resident", "Add, s", "Read, s", "Transitions given"]
    return markdown(header, rows, text_columns=2)


def training(results: Results) -> str:
    rows = []
    for algorithm, run in results["training"]["runs"].items():
        for name, row in run["buffers"].items():
            wall, own = row["wall_seconds"], row["buffer_seconds"]
            same = "yes" if row["weights"] == run["buffers"]["SB3"]["weights"] else "no"
            filling = number(row["fill_seconds"]) if "fill_seconds" in row else ""
            taken = f"{own:.3f}", f"{wall:.1f}", f"{own / wall:.1%}", filling
            rows.append([f"{algorithm}, {run['steps']:,} steps", name, same, *taken])
    header = ["Run", "Buffer", "SB3's weights", "Buffer, s", "Wall clock, s", "Share", "Filling, s"]
    alone = results["training"]["ppo_iteration"]
    return (
        f"{markdown(header, rows, text_columns=3)}\n\n"
        f"The buffer's part of one PPO iteration on stacked frames takes "
        f"{alone['torchxb'] / 1e3:.1f} ms against SB3's {alone['SB3'] / 1e3:.1f} ms: "
        f"{alone['SB3'] / alone['torchxb']:.1f} times as fast."
    )


def growth(results: Results) -> str:
    rows = []
    for row in results["growth"]["sizes"]:
        held, size = row["bytes"], row["transitions"]
        figures = map(number, [held / size, *(row[call] for call in CALLS)])
        rows.append([row["library"], f"{size:,}", format_bytes(held), *figures])
    header = ["Buffer", "Transitions", "Memory", "Bytes each", *(f"`{c}`, µs" for c in CALLS)]
    return markdown(header, rows)


def hardware(results: Results) -> str:
    """Every value that the runs recorded, so that a run on another machine shows."""
    facts: dict[str, dict[str, None]] = {}
    for run in results.values():
        for name, value in run["machine"].items():
            facts.setdefault(name.replace("_", " "), {})[str(value)] = None
    return "; ".join(f"{name} {' and '.join(values)}" for name, values in facts.items()) + "."


def disk(results: Results) -> str:
    rows = []
    for name, figures in results["disk"]["sampling"].items():
        for place, warm in figures["warm"].items():
            cold, extend = figures["cold"].get(place), figures["extend"].get(place)
            rows.append(
                [
                    f"{name}, {format_bytes(figures['file_bytes'])}: {place}",
                    number(warm),
                    f"{warm / figures['warm']['memory'] - 1:+.0%}" if cold else "",
                    number(cold["microseconds"]) if cold else "",
                    format_bytes(cold["bytes_read"]) if cold else "",
                    number(extend) if extend else "",
                ]
            )
    header = ["µs", "`sample(256)`", "Beside memory", "Cold", "Read when cold", "`extend`, an item"]
    return markdown(header, rows)


def disk_workers(results: Results) -> str:
    figures = results["disk"]["workers"]
    rows = [
        ["`load`, which checks the file", f"{figures['load_seconds']:.1f} s"],
        ["Sending the buffer to a worker", f"{figures['send_seconds']:.2f} s"],
        ["From its arrival to the first batch", f"{figures['seconds']:.2f} s"],
        ["A worker's private memory", format_bytes(figures["private_bytes"])],
    ]
    size = f"{figures['items']:,} transitions in {format_bytes(figures['file_bytes'])}"
    return markdown([size, ""], rows)
