"""`torchxb check`, and the conditions that only a real device has."""

import json
import re

import numpy as np
import pytest
import torch

import torchxb
from oracle import assert_same_bits
from torchxb._cli import check, main, timing
from torchxb._cli.check import proof, speed
from torchxb._cli.check.scenes import SCENES
from torchxb._cli.check.setups import setups_of
from torchxb._delivery.device import choice
from torchxb_kernels.device import Kernels, torch_backend


@pytest.fixture
def small(monkeypatch, afresh):
    """The whole command, on few items."""
    monkeypatch.setattr(proof, "_CAPACITY", 6)
    monkeypatch.setattr(proof, "_BATCHES", (3, 2))
    monkeypatch.setattr(speed, "_REPLAY_STEPS", 4)
    monkeypatch.setattr(speed, "_ROLLOUT_STEPS", 2)
    monkeypatch.setattr(check, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "keep_freed_memory", lambda: None)  # it would outlast the test


def test_it_proves_and_times_a_cpu(small, capsys, tmp_path):
    assert main(["check", "--device", "cpu", "--json", str(tmp_path / "report")]) == 0
    out, report = capsys.readouterr().out, json.loads((tmp_path / "report").read_text())
    assert out.endswith("Every byte was right.\n")
    assert re.search(r"sample\(256\) +SB3 .*\n +native .*x\n", out)
    exact = dict.fromkeys(SCENES, "exact")
    setups = "native", "numpy", "torch, staged", "torch, resident"
    assert report["bytes"] == dict.fromkeys(setups, exact)
    for calls in report["microseconds"].values():
        assert list(calls) == ["sample(32)", "sample(256)", "PPO epoch"]
        assert all(
            0 < row["host"] <= row["ready"] for call in calls.values() for row in call.values()
        )


@pytest.mark.parametrize("is_self_checked", [True, False])
def test_one_wrong_byte_fails_it(small, capsys, monkeypatch, is_self_checked):
    def decode(section, plan, source, out):
        torch_backend.decode(section, plan, source, out)
        out[-1:] += 1

    monkeypatch.setattr(torch_backend, "prepare", lambda device: Kernels(decode))
    monkeypatch.setattr(check, "_TIMED_SCENES", ())
    if not is_self_checked:
        monkeypatch.setattr(choice.self_check, "check", lambda *_: None)
    assert main(["check", "--device", "cpu"]) == 1
    out, error = capsys.readouterr()
    assert ("wrong bytes" if is_self_checked else "WRONG BYTES") in out
    assert "these failed: torch" in error
    assert "Every byte" not in out


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize(
    ("name", "backend"),
    [("cuda", "native"), ("cuda", "triton"), ("cuda", "nvcomp"), ("mps", "metal")],
)
def test_a_real_device_that_lags_gets_full_batches_right(need, name, backend, scene):
    need(name, getattr(torch, name).is_available())
    device = choice.resolved(torch.device(name))
    need(backend, backend == "native" or choice.is_present(backend, device))
    wrong = {
        setup: proof.wrong_bytes(setup, scene, device, 3) for setup in setups_of(backend, device)
    }
    assert not any(wrong.values()), wrong


@pytest.mark.parametrize("storage", ["host", "device"])
def test_a_real_gpu_reads_and_writes_past_2_gib(need, storage):
    need("cuda", torch.cuda.is_available())
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("it takes 16 GB of device memory")
    frames = np.random.default_rng(0).integers(256, size=(8, 1 << 22), dtype=np.uint8)
    buffer = torchxb.TensorBuffer(560, device="cuda", codec="rle", storage=storage)
    for step in range(70):
        buffer.extend(frames + np.uint8(step))
    assert buffer.stats().held_bytes > 1 << 31
    assert_same_bits(buffer[:][-8:].cpu().numpy(), frames + np.uint8(69))
