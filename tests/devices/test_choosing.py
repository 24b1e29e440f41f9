"""Who decodes, and what happens when a back end is absent, broken or wrong."""

import pickle
import re
import sys

import pytest
import torch

import torchxb
from oracle import assert_same_bits
from torchxb._delivery.device import choice
from torchxb_kernels.device import Kernels, torch_backend
from toys import sprite_stacks

FRAMES = sprite_stacks(6, (20, 20))


def decoded_by(**options):
    """The back end that `stats` names, once a buffer has given the right bytes."""
    buffer = torchxb.TensorBuffer(6, **options)
    buffer.extend({"obs": FRAMES})
    for _ in range(2):
        assert_same_bits(buffer[:]["obs"].cpu().numpy(), FRAMES)
    backend = buffer.stats().fields["obs"].backend
    assert f"by {backend}" in repr(buffer.stats())
    return backend


def uninstall(monkeypatch, library, module):
    monkeypatch.setitem(sys.modules, library, None)
    monkeypatch.delitem(sys.modules, f"torchxb_kernels.device.{module}", raising=False)


@pytest.mark.parametrize(
    ("backend", "codec", "expected"),
    [
        ("auto", "rle", "triton"),
        ("auto", "lz4", "nvcomp"),
        ("auto", "zstd", "nvcomp"),
        ("auto", "gzip", "native"),
        ("torch", "rle", "torch"),
        ("triton", "lz4", "native"),
        ("nvcomp", "rle", "native"),
        ("native", "rle", "native"),
    ],
)
def test_each_codec_has_its_decoder_on_cuda(machine, backend, codec, expected):
    assert decoded_by(device="cuda", backend=backend, codec=codec) == expected


def test_without_the_extras_auto_takes_what_is_there(machine, monkeypatch):
    uninstall(monkeypatch, "triton", "triton_backend")
    uninstall(monkeypatch, "nvidia", "nvcomp")
    assert decoded_by(device="cuda", codec="rle") == "native"
    assert decoded_by(device="cuda", codec="rle", storage="device") == "torch"
    assert decoded_by(device="cuda", codec="lz4") == "native"


def test_rocm_has_triton_and_no_nvcomp(machine, monkeypatch):
    monkeypatch.setattr(torch.version, "hip", "7.0")
    assert decoded_by(device="cuda", codec="rle") == "triton"
    assert decoded_by(device="cuda", codec="lz4") == "native"


def crashes(section, plan, source, out):
    raise OSError("no C compiler")


def does_nothing(section, plan, source, out):
    pass


def flips_a_bit(section, plan, source, out):
    torch_backend.decode(section, plan, source, out)
    out[-1:].bitwise_xor_(1)


FAULTS = [(crashes, "no C compiler"), (does_nothing, "wrong bytes"), (flips_a_bit, "wrong bytes")]


@pytest.mark.parametrize(("decode", "reason"), FAULTS)
def test_auto_warns_once_of_a_faulty_back_end_and_stays_exact(machine, monkeypatch, decode, reason):
    monkeypatch.setattr("torchxb_kernels.device.triton_backend.prepare", lambda _: Kernels(decode))
    with pytest.warns(RuntimeWarning, match=f"triton.*{reason}.*host decodes") as caught:
        assert [decoded_by(device="cuda", codec="rle") for _ in range(2)] == ["native"] * 2
    assert len(caught) == 1


@pytest.mark.parametrize(("decode", "reason"), FAULTS)
def test_a_faulty_back_end_that_is_named_raises_at_once(machine, monkeypatch, decode, reason):
    monkeypatch.setattr("torchxb_kernels.device.triton_backend.prepare", lambda _: Kernels(decode))
    with pytest.raises(RuntimeError, match=f"backend='triton' cannot run on cuda:0.*{reason}"):
        torchxb.TensorBuffer(6, device="cuda", backend="triton")


def test_a_shader_that_does_not_compile_leaves_the_host_to_decode(machine, monkeypatch):
    def compile_shader(source):
        raise SyntaxError("program_source:1:1: error")

    monkeypatch.setattr(torch.mps, "compile_shader", compile_shader)
    with pytest.warns(RuntimeWarning, match="metal.*SyntaxError: program_source"):
        assert decoded_by(device="mps") == "native"


@pytest.mark.parametrize(
    ("backend", "library", "module", "extra"),
    [
        ("triton", "triton", "triton_backend", "triton"),
        ("nvcomp", "nvidia", "nvcomp", "nvcomp-cu12"),
    ],
)
def test_a_missing_extra_is_named(machine, monkeypatch, backend, library, module, extra):
    uninstall(monkeypatch, library, module)
    with pytest.raises(RuntimeError, match=rf"not installed \(pip install 'torchxb\[{extra}\]'"):
        torchxb.TensorBuffer(6, device="cuda", backend=backend)


@pytest.mark.usefixtures("afresh", "linux")
@pytest.mark.parametrize(
    ("backend", "need"), [("triton", "CUDA or ROCm"), ("nvcomp", "NVIDIA GPU"), ("metal", "'mps'")]
)
def test_a_back_end_for_another_device_says_which(backend, need):
    with pytest.raises(RuntimeError, match=f"backend='{backend}' cannot run on cpu.*{need}"):
        torchxb.TensorBuffer(6, backend=backend)


def test_a_loaded_buffer_that_cannot_have_its_back_end_warns_once(machine):
    buffer = torchxb.TensorBuffer(6, device="cuda", backend="triton", pin_memory=True)
    buffer.extend(FRAMES)
    loaded = pickle.loads(pickle.dumps(buffer))
    loaded.device = "cpu"
    with pytest.warns(RuntimeWarning, match="takes the default.*triton.*pin_memory") as caught:
        assert_same_bits([loaded[:].numpy(), loaded[:].numpy()], [FRAMES, FRAMES])
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("required", "outcome"),
    [
        ("mps", pytest.skip),
        ("mps, cuda", pytest.fail),
        ("triton", pytest.fail),
        ("GPU", pytest.fail),
    ],
)
def test_the_switch_turns_a_skip_into_a_failure(need, monkeypatch, required, outcome):
    monkeypatch.setenv("TORCHXB_REQUIRE_DEVICES", required)
    with pytest.raises(outcome.Exception):
        need("cuda", False)


def test_with_a_broken_triton_resident_pages_are_decoded_by_torch(machine, monkeypatch):
    monkeypatch.setattr("torchxb_kernels.device.triton_backend.prepare", lambda _: Kernels(crashes))
    with pytest.warns(RuntimeWarning, match="triton.*no C compiler.*torch back end decodes"):
        assert decoded_by(device="cuda", codec="rle", storage="device") == "torch"


@pytest.mark.parametrize(
    ("name", "backend", "reason"),
    [("cuda", "triton", "Triton 3.3 or later.*not 3.0.0"), ("mps", "metal", "torch 2.7 or later")],
)
def test_on_an_old_torch_the_host_decodes_and_the_survey_says_why(
    machine, monkeypatch, name, backend, reason
):
    monkeypatch.setattr("triton.__version__", "3.0.0")
    monkeypatch.delattr(torch.mps, "compile_shader")
    assert decoded_by(device=name, codec="rle") == "native"
    assert re.search(reason, choice.survey(torch.device(name))[backend])
