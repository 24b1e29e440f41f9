"""The tables of the README, and of each feature's own benchmark. See tables.py."""

from figures.charts import MEAN, Results, number
from figures.tables import markdown, times
from torchxb._core.stats import format_bytes

ACTORS, TRANSITIONS_A_SECOND, CAPACITY, BATCHES_A_SECOND = 100, 1_000, 100_000_000, 100


def headline(results: Results) -> str:
    peers, fresh = results["peers"], results["peers"]["fresh_pages"]
    game, mean = peers["workloads"]["MsPacman"], peers["workloads"][MEAN]

    def gain(figures: Results) -> str:
        return times(figures["SB3"], figures["torchxb"])

    rows = [["Smaller", gain(game["bytes"]), gain(mean["bytes"])]]
    rows += [[f"`{c}`, as fast", gain(game[c]), gain(mean[c])] for c in ("add", *fresh)]
    header = ["Beside SB3", "MsPacman", f"Mean of {len(peers['games'])} games"]
    return (
        f"{markdown(header, rows)}\n\n"
        "That is one CPU thread, against SB3's best case. When the allocator gives SB3 fresh pages "
        f"for each batch, `sample(256)` is {gain(fresh['sample(256)'])} as fast."
    )


def vectors(results: Results) -> str:
    rows = [
        [
            name if name.startswith("GAE") else f"`{name}`",
            *(number(t[who]) for who in ("sb3", "rlox", "torchxb")),
            *(times(t[who], t["torchxb"]) for who in ("sb3", "rlox")),
        ]
        for name, t in results["vectors"]["figures"].items()
        if "rlox" in t
    ]
    return markdown(["µs", "SB3", "rlox", "torchxb", "As fast as SB3", "As fast as rlox"], rows)


def returns_and_goals(results: Results) -> str:
    figures, rows = results["vectors"]["figures"], []
    for name in "n-step", "HER":
        samples = (figures[f"{name} sample({n})"] for n in (32, 256))
        sizes = map(number, figures[f"{name} bytes a transition"].values())
        rows.append([name, *(times(t["sb3"], t["torchxb"]) for t in samples), *sizes])
    speeds = [f"`sample({n})`, as fast as SB3's" for n in (32, 256)]
    return markdown(["Buffer", *speeds, "Bytes a transition", "In `ReplayBuffer`"], rows)


def classes(results: Results) -> str:
    workloads = results["tensor"]["classes"]
    rows = [
        [name, *(f"{t['TensorBuffer'] / t['ReplayBuffer']:.2f}" for t in calls.values())]
        for name, calls in workloads.items()
    ]
    return markdown(["Share of its time", *(f"`{c}`" for c in workloads["MsPacman"])], rows)


def files(results: Results) -> str:
    rows = []
    for name, file in results["tensor"]["files"].items():
        ms, extra = file["ms"], number(max(file["extra MB"].values()))
        shares = [times(ms[call], ms["copy"]) for call in ("save", "load")]
        shares.append(times(ms["save over a file"], ms["copy and fsync"]))
        rows.append([name, number(file["MB"]), number(ms["copy"]), *shares, extra])
    header = ["File", "MB", "Copy, ms", "`save`", "`load`", "`save` over a file", "Extra MB"]
    return markdown(header, rows)


def torchrl(results: Results) -> str:
    figures = results["torchrl"]
    measures = {"Bytes a step": figures["bytes a step"]}
    for call, t in figures["microseconds"].items():
        measures[f"`{call}`, µs" if "(" in call else f"{call}, µs"] = t
    rows = [[name, *map(number, t.values()), times(*t.values())] for name, t in measures.items()]
    header = ["", *(f"`{name}`" for name in figures["bytes a step"]), "Gain"]
    (few, quick), (many, slow) = figures["slices by size"].items()
    return (
        f"{markdown(header, rows)}\n\n"
        f"The slices take {slow / quick:.2f} times as long from {int(many):,} steps as from "
        f"{int(few):,}."
    )


def sequences(results: Results) -> str:
    calls = results["sequences"]["microseconds"]
    rows = [[f"`{c}`" if "(" in c else c, number(us / 1e3)] for c, us in calls.items()]
    return markdown(["1,024 transitions", "ms"], rows)


def priorities(results: Results) -> str:
    rows = [
        [f"{int(size):,}", *map(number, t.values()), times(t["cpprb"], t["torchxb"])]
        for size, t in results["priorities"]["microseconds"].items()
    ]
    return markdown(["Items", "cpprb, µs", "torchxb, µs", "As fast"], rows, text_columns=0)


def wire(results: Results) -> str:
    run = results["ray"]
    sent = {call: sizes["wire"] for call, sizes in run["bytes_written"].items()} | run["bytes_read"]
    rows = [[f"`{c}`", number(n), f"1/{number(run['bytes']['raw'] / n)}"] for c, n in sent.items()]
    return markdown(["Call", "Bytes a transition", "Share of raw"], rows)


def sharded(results: Results) -> str:
    rows = [
        [
            f"`{call}`",
            *(
                number(t[who] / 1e3) if who in t else ""
                for who in ("plain", "torchxb", "round trip")
            ),
            times(t["plain"], t["torchxb"]),
        ]
        for call, t in results["ray"]["microseconds"].items()
    ]
    return markdown(["ms", "Plain arrays", "torchxb", "Round trip", "As fast"], rows)


def streams(results: Results) -> str:
    run = results["streams"]
    memory, chunks, rewrite = run["autoreset_bytes"], run["action_chunks"], run["rewrite"]
    sequences = {"MsPacman": run["image_sequences"]}
    sequences |= {f"{int(size):,} vectors": t for size, t in run["small_sequences"].items()}
    rows = [
        ("Bytes an item, reset rows left out", memory["named"], "All rows kept", memory["kept"]),
        ("The same without `stream=`", memory["unnamed"], "All rows kept", memory["kept"]),
        *(
            (f"`sample_sequences(16, 64)` of {name}, µs", t["named"], "Turns", t["turns"])
            for name, t in sequences.items()
        ),
        (
            "`sample_around`, 256 observations with 16 actions, µs",
            *(chunks["sample_around"], "`sample` of the observations", chunks["sample"]),
        ),
        (
            "Bytes an item after ten rewrites",
            *(rewrite["rewritten_bytes"], "A fresh buffer", rewrite["fresh_bytes"]),
        ),
        (
            "Rewriting an item, µs",
            *(rewrite["microseconds"], "Adding it", rewrite["extend_microseconds"]),
        ),
        ("Writing latents back, µs", run["latents"]["auto"], "`plain`", run["latents"]["plain"]),
    ]
    cells = [[a, number(x), b, number(y), f"{x / y:.2f}"] for a, x, b, y in rows]
    return markdown(["Measure", "Figure", "Beside", "Its figure", "Ratio"], cells)


def cluster(results: Results) -> str:
    run = results["ray"]
    written, raw = run["bytes_written"]["extend(200)"], run["bytes"]["raw"]
    needs = {
        "Memory, over all shards": (CAPACITY, written["held"]),
        "Into the shards, a second": (ACTORS * TRANSITIONS_A_SECOND, written["wire"]),
        "To the learner, a second": (256 * BATCHES_A_SECOND, run["bytes_read"]["sample(256)"]),
    }
    rows = [[k, format_bytes(n * size), format_bytes(n * raw)] for k, (n, size) in needs.items()]
    return (
        f"This is a calculation, for {ACTORS} actors that each play {TRANSITIONS_A_SECOND:,} "
        f"transitions of MsPacman a second and write 200 at a time, a buffer of {CAPACITY:,}, and "
        f"a learner that takes {BATCHES_A_SECOND} batches of 256 a second.\n\n"
        + markdown(["", "torchxb", "Plain arrays"], rows)
    )


def threads(results: Results) -> str:
    figures = results["threads"]
    rows = [
        [f"`{call}`{label}", *map(number, times.values())]
        for company, label in (("alone", ""), ("busy", ", beside the thread"))
        for call, times in figures[company].items()
    ]
    codecs = [f"`{name}`" for name in figures["alone"]["add"] if name != "SB3"]
    return markdown(["µs", "SB3", *codecs], rows)
