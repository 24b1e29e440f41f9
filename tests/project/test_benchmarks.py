"""The benchmarks feed buffers what training would, still run, and agree with their page."""

import sys
from copy import deepcopy

import numpy as np
import pytest

import benchmark_codecs
import benchmark_disk
import benchmark_growth
import benchmark_peers
import benchmark_threads
import report
from figures import tables
from harness import workload
from items import noise

STEPS = 200


@pytest.fixture(scope="module")
def short_recordings(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(workload, "RECORDINGS", tmp_path_factory.mktemp("recordings"))
        patch.setattr(workload, "GAME_STEPS", STEPS)
        yield


@pytest.mark.parametrize("page", report.PAGES, ids=lambda page: page.name)
def test_the_page_has_the_committed_results(page):
    text = page.read_text(encoding="utf-8")
    assert report.filled(page, report.load()) == text, "run python benchmarks/report.py"
    assert "<!-- end -->" in text


def test_a_loss_is_listed_with_its_winner():
    results = report.load()
    level = dict.fromkeys(tables.contestants(results), 10)
    level = {measure: level.copy() for measure in ("bytes", *report.CALLS)}
    lost = deepcopy(level)
    lost["add"] |= {"SB3": 8, "cpprb": 4}
    results["peers"]["workloads"] = {report.MEAN: level, "Lost": lost}
    assert tables.losses(results).splitlines()[2:] == ["| Lost |  | cpprb, 2.5x |  |  |"]


@pytest.mark.slow
@pytest.mark.usefixtures("short_recordings")
def test_playback_gives_the_emulators_own_arrays():
    live = workload.stacked(workload.atari_env("MsPacman", workload.N_ENVS))
    played, ends = workload.transitions(*workload.workload("MsPacman")), 0
    for ours, theirs in zip(played, workload.transitions(live, STEPS), strict=True):
        for at in (0, 1, 3, 4):  # not the actions, which a recording does not keep
            np.testing.assert_array_equal(ours[at], theirs[at], strict=True)
            assert ours[at].strides == theirs[at].strides
        ends += ours[4].sum()
    assert ends > 0


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_disk_benchmark_measures_each_place(tmp_path):
    batches = [{"obs": noise(400)["obs"], "done": np.zeros(400, bool)}]
    figures = benchmark_disk.measure_sampling(batches, 800, tmp_path, 10)
    assert list(figures["warm"]) == ["memory", "directory", "mapped"]
    assert figures["file_bytes"] > 800 * 1024


@pytest.mark.slow
@pytest.mark.usefixtures("short_recordings")
def test_each_benchmark_measures_a_short_recording(monkeypatch):
    monkeypatch.setattr(benchmark_peers, "FEW_STEPS", 20)
    monkeypatch.setattr(benchmark_peers, "SAMPLE_ROUNDS", {32: 10})
    names = ["SB3", "torchxb", "sb3-extra lz4"]
    speed = benchmark_peers.measure_speed(names, "MsPacman")
    assert list(speed["add"]) == names
    assert set(speed["sample(32)"]) == {*names, "floor"}

    beside = benchmark_threads.measure("MsPacman", 20, 1)["busy"]
    assert list(beside["sample(256)"]) == ["SB3", *benchmark_threads.CODECS]

    raw = 2 * 4 * 84 * 84 * STEPS * workload.N_ENVS
    assert benchmark_codecs.measure("SB3", "none", STEPS, 10)["counted_bytes"] == raw
    assert benchmark_codecs.measure("torchxb", "auto", STEPS, 1)["counted_bytes"] < raw / 50
    assert benchmark_growth.bytes_when_full("SB3", 2 * STEPS * workload.N_ENVS) > raw


@pytest.mark.slow
@pytest.mark.usefixtures("short_recordings")
def test_the_training_benchmark_times_the_buffer_and_leaves_the_weights_alone(monkeypatch):
    import benchmark_training

    monkeypatch.setattr(benchmark_training, "RECORDED_STEPS", 50)
    sb3, ours = (benchmark_training.run_dqn(name, 12, 120) for name in ("SB3", "torchxb"))
    assert sb3["weights"] == ours["weights"]
    assert 0 < ours["buffer_seconds"] < ours["wall_seconds"]
