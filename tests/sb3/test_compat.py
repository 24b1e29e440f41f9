"""`torchxb.compat` against the installed sb3-extra-buffers."""

import inspect
import warnings
from copy import deepcopy
from functools import partial

import numpy as np
import pytest
import torch
from gymnasium import spaces
from sb3_extra_buffers import compressed as original
from stable_baselines3 import DQN, PPO
from stable_baselines3.common import buffers as stock

from oracle import assert_same_bits, assert_same_draws
from torchxb import compat
from toys import image_space, sprite_env, toy_env, transitions
from training import assert_same_weights, new_model

CLASSES = [name for name in compat.__all__ if name.startswith("Compressed")]
PICTURES = spaces.Dict(front=image_space(1, 20, 20), map=image_space(1, 4, 4))


def filled(cls, env, **options):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Failed to initialize")  # it has no Numba, or no isal
        buffer = cls(8, env.observation_space, env.action_space, "cpu", n_envs=2, **options)
    env.seed(0)
    for obs, next_obs, action, reward, done, infos in transitions(env, 8):
        if isinstance(buffer, stock.ReplayBuffer):
            buffer.add(obs, next_obs, action, reward, done, infos)
        else:
            buffer.add(obs, action, reward, done, torch.ones(2), torch.zeros(2))
    return buffer


def draw(buffer):
    return buffer.sample(9) if isinstance(buffer, stock.ReplayBuffer) else list(buffer.get(9))


def assert_alike(name, env=None, **options):
    env = env or (sprite_env(PICTURES) if "Dict" in name else toy_env("grey"))
    ours = filled(getattr(compat, name), env, **options)
    assert_same_draws(ours, filled(getattr(original, name), env, **deepcopy(options)), draw)
    return ours


@pytest.mark.parametrize("name", [*CLASSES, "find_buffer_dtypes", "find_smallest_dtype"])
def test_arguments_have_the_same_names_order_and_defaults(name):
    def arguments(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(p.name, p.kind, p.default) for p in parameters if p.kind != p.VAR_KEYWORD]

    assert arguments(compat) == arguments(original)


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize(
    ("method", "codec"),
    [
        *[(method, "rle") for method in ("rle", "rle-jit", "rle-old")],
        *[("none", "none"), ("none1", "none")],
        *[("gzip", "gzip/9"), ("gzip1", "gzip/1"), ("gzip-1", "gzip")],
        *[("igzip", "gzip/3"), ("igzip0", "gzip/1"), ("igzip/9", "gzip/3")],
        *[("zstd", "zstd/3"), ("zstd7", "zstd/7"), ("zstd-3", "zstd/-3"), ("zstd/-5", "zstd/-5")],
        *[("lz4-frame", "lz4/0"), ("lz4-frame/5", "lz4/5"), ("lz4-frame/16", "lz4/12")],
        *[("lz4-block", "lz4/9"), ("lz4-block/-4", "lz4/-4")],
    ],
)
def test_each_method(name, method, codec):
    fields = assert_alike(name, compression_method=method).stats().fields
    assert next(iter(fields.values())).codec == codec


@pytest.mark.parametrize(
    ("options", "codec"),
    [
        ({"compression_method": "zstd"}, "zstd/9"),
        ({"compression_method": "zstd2"}, "zstd/2"),
        ({"compression_method": "zstd2", "codec": "lz4"}, "lz4"),
    ],
)
def test_where_the_level_comes_from(options, codec):
    settings = {"compresslevel": 9, "threads": 1}
    cls = compat.CompressedReplayBuffer
    buffer = filled(cls, toy_env("grey"), compression_kwargs=settings, **options)
    assert buffer.stats().fields["observations"].codec == codec
    assert settings == {"compresslevel": 9, "threads": 1}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("CompressedReplayBuffer", {"output_dtype": "float"}),
        ("CompressedReplayBuffer", {"output_dtype": "float", "normalize_images": True}),
        ("CompressedDictReplayBuffer", {"output_dtype": "float"}),
        ("CompressedDictReplayBuffer", {"normalize_images": True}),
        ("CompressedDictRolloutBuffer", {"normalize_images": True}),
    ],
    ids=str,
)
def test_conversions(name, options):
    assert_alike(name, **options)


@pytest.mark.parametrize("name", ["CompressedReplayBuffer", "CompressedRolloutBuffer"])
def test_float_observations(name):
    dtypes = compat.find_buffer_dtypes((40,), np.float64)
    assert_alike(name, toy_env("float64"), dtypes=dtypes, normalize_images=True)


@pytest.mark.parametrize("name", ["CompressedReplayBuffer", "CompressedRolloutBuffer"])
def test_bytes_can_be_normalized_where_the_original_fails(name):
    batches = []
    for normalize in True, False:
        buffer = filled(getattr(compat, name), toy_env("grey"), normalize_images=normalize)
        batches.append(buffer.sample(4) if "Replay" in name else next(buffer.get(4)))
        np.random.seed(0)
    assert_same_bits(batches[0].observations, batches[1].observations / 255)


@pytest.mark.parametrize("name", CLASSES)
def test_the_originals_losses_are_not_carried_over(name):
    """It casts to one dtype, uint8 unless told, and its runs overflow at 65,535."""
    is_dict = "Dict" in name
    blank = spaces.Box(7, 7, (70_000,), np.uint8)
    for space in spaces.Box(-1, 1, (4,)), blank:
        env = sprite_env(spaces.Dict(one=space, other=image_space(3)) if is_dict else space)
        exact = getattr(stock, name.removeprefix("Compressed"))
        assert_same_draws(filled(getattr(compat, name), env), filled(exact, env), draw)


@pytest.mark.parametrize("name", CLASSES)
@pytest.mark.parametrize("method", ["lz4", "lz4-frame5", "zstd/", "zstd/x", "ZSTD", "", None])
def test_an_unknown_method_is_refused(name, method):
    with pytest.raises(ValueError, match=r"Unknown compression method.*use one of.*lz4-block"):
        getattr(compat, name)(8, PICTURES, spaces.Discrete(2), compression_method=method)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"compression_method": "rle3"}, "has no levels"),
        ({"compression_method": "gzip10"}, "from 0 to 9"),
        ({"output_dtype": "half"}, "use 'raw' or 'float'"),
    ],
)
def test_bad_values_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        compat.CompressedReplayBuffer(8, PICTURES, spaces.Discrete(2), **options)


@pytest.mark.filterwarnings("ignore:overflow encountered in cast")  # the original's comparison
def test_helpers():
    edges = [2**bits + step for bits in (7, 8, 15, 16, 31, 32, 63, 64) for step in (-1, 0)]
    for value in 0, *edges, 1e39, float("inf"):
        for arguments in (value,), (value, True, np.int64):
            assert compat.find_smallest_dtype(*arguments) is original.find_smallest_dtype(
                *arguments
            )
    for arguments in [(200,)], [(4, 84, 84)], [(3, 240, 320), np.float32, "zstd3"], [70_000]:
        assert compat.find_buffer_dtypes(*arguments) == original.find_buffer_dtypes(*arguments)


def script(module, algorithm):
    """As a user of either package would write it."""
    env = toy_env("grey")
    method = "rle-jit" if module.has_numba() else "igzip3" if module.has_igzip() else "rle"
    dtypes = module.find_buffer_dtypes(env.observation_space.shape, np.uint8, method)
    if module.has_numba():
        module.init_jit(**dtypes)
    cls = module.CompressedReplayBuffer if algorithm is DQN else module.CompressedRolloutBuffer
    return new_model(algorithm, env, cls, {"dtypes": dtypes, "compression_method": method})


@pytest.mark.parametrize("algorithm", [DQN, PPO])
def test_a_script_ends_in_the_same_weights_after_its_import_is_changed(algorithm, tmp_path):
    def run(model):
        model.learn(32).save(tmp_path / "model")
        return algorithm.load(tmp_path / "model", env=model.env, device="cpu").learn(32)

    assert_same_weights(*(partial(script, m, algorithm) for m in (compat, original)), run)
