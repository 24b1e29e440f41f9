"""`torchxb check`, and the conditions that only a real device has."""

import ctypes
import json
import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch

import benchmark_gpu
import simulation
import torchxb
from oracle import assert_same_bits
from torchxb._cli import check, info, main
from torchxb._cli import machine as hardware
from torchxb._cli.check import proof, speed
from torchxb._cli.check.scenes import SCENES
from torchxb._cli.check.setups import Setup, WayNotTakenError, setups_of
from torchxb._delivery.device import choice, pinning
from torchxb._delivery.device.link import Link
from torchxb._delivery.device.mirror import Mirror
from torchxb_kernels.device import Kernels, metal, torch_backend


@pytest.fixture
def small(monkeypatch, afresh):
    """The whole command, on few items."""
    monkeypatch.setattr(proof, "_CAPACITY", 6)
    monkeypatch.setattr(proof, "_BATCHES", (3, 2))
    monkeypatch.setattr(speed, "_REPLAY_STEPS", 4)
    monkeypatch.setattr(speed, "_ROLLOUT_STEPS", 2)
    monkeypatch.setattr(speed, "_ENVS", 2)
    monkeypatch.setattr(check, "_ROUNDS", 1)
    monkeypatch.setattr(check, "keep_freed_memory", lambda: None)  # it would outlast the test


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


@pytest.fixture
def checked(small, machine, monkeypatch, capsys, tmp_path):
    """Runs the command on the simulated machine. Gives its exit code, output and report."""
    monkeypatch.setattr(hardware, "devices", lambda: {"cpu": "", "cuda:0": "", "mps:0": ""})
    monkeypatch.setattr(info, "_host_problem", lambda *_: None)
    monkeypatch.setattr(proof, "_lag", lambda device: None)  # This machine always lags.
    monkeypatch.setattr(check, "SCENES", ["grey"])
    monkeypatch.setattr(check, "_TIMED_SCENES", ())
    monkeypatch.setattr(speed, "_BATCHES", (3,))
    monkeypatch.setattr(metal, "prepare", _metal_in_torch)

    def checked(device="cuda", only=None):
        if only:
            monkeypatch.setattr(
                check, "setups_of", lambda *a: [s for s in setups_of(*a) if only(s)]
            )
        code = main(["check", "--device", device, "--json", str(tmp_path / "report")])
        return code, "".join(capsys.readouterr()), json.loads((tmp_path / "report").read_text())

    return checked


def _metal_in_torch(device, prepare=metal.prepare):
    """The Metal kernels themselves need a C++ compiler: see test_metal.py."""
    prepare(device)
    return Kernels(lambda *arguments: torch_backend.decode(*arguments))


_WAYS = "fetched", "staged", "resident", "pageable"
ROWS = {
    "cuda": [
        *("native, decoded", "numpy, decoded", "torch, staged", "torch, resident"),
        *(f"triton, {way}" for way in _WAYS),
        *(f"nvcomp, {way}, {codec}" for codec in ("lz4", "zstd") for way in _WAYS),
    ],
    "mps": [
        *("native, decoded", "numpy, decoded", "torch, staged", "torch, resident"),
        *("metal, staged", "metal, resident"),
    ],
}


@pytest.mark.parametrize("device", ROWS)
def test_a_sound_machine_passes_in_every_way(checked, device):
    code, out, report = checked(device)
    assert report["bytes"] == {row: {"grey": "exact"} for row in ROWS[device]}
    assert (code, report["failures"], report["is_complete"]) == (0, [], True)
    assert out.endswith("Every byte was right.\n")


def plant(monkeypatch, owner, name, spoil):
    """Makes a function do its work, and then have `spoil` damage the result."""
    right = getattr(owner, name)

    def wrong(*arguments):
        result = right(*arguments)
        spoil(*arguments)
        return result

    monkeypatch.setattr(owner, name, wrong)


def _spoil_fetch(launcher, programs, staging, staged_bytes, landing):
    """Flips a bit in the first small field."""
    simulation.memory(landing + 64, 1)[:] ^= 1


def _spoil_triton(launcher, count, plan, first_job, source, out):
    places = int(simulation.memory(first_job, 8).view(np.int64)[0])
    simulation.memory(out + int(simulation.memory(plan + places, 8).view(np.int64)[0]), 1)[:] ^= 1


def _spoil_upload(link, page, start, target):
    target[64:65].bitwise_xor_(1)


def _spoil_torch(section, plan, source, out):
    out[:1].bitwise_xor_(1)


def _plant_in_nvcomp(monkeypatch, request):
    library = request.getfixturevalue("nvcomp_stand_in")
    does_nothing = ctypes.CFUNCTYPE(ctypes.c_size_t, *[ctypes.c_size_t] * 4)(lambda *a: a[-1])
    request.addfinalizer(lambda: does_nothing)
    for name in "decode_LZ4", "decode_Zstd":
        address = ctypes.cast(does_nothing, ctypes.c_void_p).value
        monkeypatch.setattr(ctypes.c_void_p.in_dll(library, name), "value", address)


def _plant_in_mirror(monkeypatch, request):
    def spoil(mirror, landing):
        mirror.bytes[mirror.bytes == 120] = 121  # the maze's walls

    plant(monkeypatch, Mirror, "apply", spoil)


def _planter(*arguments):
    return lambda monkeypatch, request: plant(monkeypatch, *arguments)


# Each row of the check, with a fault in a part that its frames must pass.
FAULTS = [
    *(
        (device, row, _planter(Link, "send_page", _spoil_upload))
        for device in ROWS
        for row in ROWS[device]
        if "decoded" in row
    ),
    *(
        ("cuda", row, _planter(simulation._Launcher, "_fetch", _spoil_fetch))
        for row in ROWS["cuda"]
        if "fetched" in row
    ),
    *(
        ("cuda", row, _planter(simulation._Launcher, "_decode", _spoil_triton))
        for row in ROWS["cuda"]
        if "triton" in row
    ),
    *(("cuda", row, _plant_in_nvcomp) for row in ROWS["cuda"] if "nvcomp" in row),
    *(
        (device, row, _planter(torch_backend, "decode", _spoil_torch))
        for device in ROWS
        for row in ROWS[device]
        if row.startswith(("torch", "metal"))
    ),
    ("cuda", "triton, resident", _plant_in_mirror),
]


@pytest.mark.parametrize(
    ("device", "row", "fault"), FAULTS, ids=[f"{d}, {r}" for d, r, _ in FAULTS]
)
def test_a_fault_that_slips_past_the_self_checks_fails_its_row(
    checked, monkeypatch, request, device, row, fault
):
    monkeypatch.setattr(choice.self_check, "check", lambda *_: None)
    fault(monkeypatch, request)
    code, out, report = checked(device, only=lambda setup: str(setup) == row)
    assert (code, report["failures"]) == (1, [row])
    assert "WRONG BYTES" in report["bytes"][row]["grey"]
    assert "Every byte" not in out


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("fault", ["corrupts", "no pinning", "no address"])
def test_a_fetch_that_fails_its_self_check_fails_the_command(checked, machine, monkeypatch, fault):
    if fault == "corrupts":
        plant(monkeypatch, simulation._Launcher, "_fetch", _spoil_fetch)
    elif fault == "no address":
        monkeypatch.setattr(pinning, "device_address", lambda address: None)
    machine.refuses_pins = fault == "no pinning"
    code, out, report = checked(only=lambda setup: setup.backend == "triton")
    assert (code, report["failures"][0]) == (1, "fetch")
    assert "fetched" not in out
    assert ("were pageable" in report["bytes"]["triton, staged"]["grey"]) == machine.refuses_pins
    with pytest.raises(RuntimeError, match="triton cannot fetch"):
        benchmark_gpu.contestants(torch.device("cuda:0"), is_thorough=False)


def test_a_way_that_is_not_taken_is_neither_proved_nor_timed(checked, monkeypatch):
    monkeypatch.setattr(pinning, "most_pinned_bytes", lambda: 0)  # so every page is staged
    code, _, report = checked(only=lambda setup: str(setup) == "triton, fetched")
    assert code == 1
    assert "'triton, fetched' were staged" in report["bytes"]["triton, fetched"]["grey"]
    monkeypatch.setattr(benchmark_gpu, "ROUNDS", 1)
    fetched, device = [Setup("triton", "fetched")], torch.device("cuda:0")
    with pytest.raises(WayNotTakenError, match="were staged"):
        benchmark_gpu.measure("grey", fetched, device, benchmark_gpu.beside_sb3)


@pytest.mark.parametrize("command", ["check", "benchmark"])
@pytest.mark.parametrize("has_cupti", [False, True])
def test_wall_times_come_first_and_outlast_a_profiler_that_fails(
    checked, monkeypatch, tmp_path, command, has_cupti
):
    scenes, path = ["grey", "grey, channels last"], tmp_path / "results"
    activities = {torch.profiler.ProfilerActivity.CUDA} if has_cupti else set()
    monkeypatch.setattr(torch.profiler, "supported_activities", lambda: activities)
    monkeypatch.setattr(torch.profiler, "profile", lambda **_: 1 / 0)
    if command == "check":
        monkeypatch.setattr(check, "_TIMED_SCENES", scenes)
        code, _, report = checked(only=lambda setup: str(setup) == "triton, resident")
        assert code == has_cupti
        timed = report["microseconds"]
    else:
        monkeypatch.setattr(benchmark_gpu, "ROUNDS", 1)
        monkeypatch.setattr(benchmark_gpu, "steady_timing", lambda: None)
        monkeypatch.setattr(benchmark_gpu, "setups_of", lambda *a: setups_of(*a)[-2:-1])
        monkeypatch.setattr(choice, "is_present", lambda name, device: name == "triton")
        with pytest.raises(ZeroDivisionError) if has_cupti else nullcontext():
            benchmark_gpu.main(["--device", "cuda", "--json", str(path), "--workloads", *scenes])
        timed = json.loads(path.read_text())["workloads"]
    assert list(timed) == scenes
    for calls in timed.values():
        assert list(calls["sample(3)"]) == ["SB3", "triton, resident", speed.LIMIT]
        assert all(row["ready"] > 0 for row in calls["sample(3)"].values())


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize(
    ("name", "backend"),
    [("cuda", "native"), ("cuda", "triton"), ("cuda", "nvcomp"), ("mps", "metal")],
)
def test_a_real_device_that_lags_gets_full_batches_right(need, name, backend, scene):
    need(name)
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
