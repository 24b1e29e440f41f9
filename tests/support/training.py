"""Trains an algorithm twice under one seed, on SB3's buffer and on ours, and compares weights."""

import inspect

import torch
from gymnasium import spaces
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm
from stable_baselines3.common.preprocessing import get_flattened_obs_dim
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor
from torch import nn

from oracle import assert_same_bits

# An algorithm gets those of these that it takes. A default run goes round the ring twice.
_OFF_POLICY = {"buffer_size": 24, "learning_starts": 16, "batch_size": 8, "train_freq": 4}
_ON_POLICY = {"n_steps": 8, "batch_size": 8, "n_epochs": 2}


class TinyExtractor(BaseFeaturesExtractor):
    """A real convolution on each image, far cheaper than NatureCNN; the rest is flattened."""

    def __init__(self, space):
        members = space.spaces if isinstance(space, spaces.Dict) else {"only": space}
        heads = {key: _head(member) for key, member in members.items()}
        super().__init__(space, 8 * len(heads))
        self.heads = nn.ModuleDict(heads)

    def forward(self, observations):
        if not isinstance(observations, dict):
            observations = {"only": observations}
        return torch.cat([head(observations[key]) for key, head in self.heads.items()], dim=1)


def _head(space):
    if len(space.shape) < 3:
        return nn.Sequential(nn.Flatten(), nn.Linear(get_flattened_obs_dim(space), 8))
    channels, height, width = space.shape
    features = 2 * (height // 4) * (width // 4)
    return nn.Sequential(nn.Conv2d(channels, 2, 4, 4), nn.Flatten(), nn.Linear(features, 8))


def new_model(algorithm, env, buffer_class=None, buffer_kwargs=None, policy=None, **options):
    """A small, seeded model. `options` go to the algorithm; no `buffer_class` means SB3's own."""
    is_off_policy = issubclass(algorithm, OffPolicyAlgorithm)
    taken = inspect.signature(algorithm).parameters
    defaults = {
        k: v for k, v in (_OFF_POLICY if is_off_policy else _ON_POLICY).items() if k in taken
    }
    defaults["policy_kwargs"] = {"features_extractor_class": TinyExtractor, "net_arch": [8]}
    kind = "replay" if is_off_policy else "rollout"
    if buffer_class is not None:
        defaults[f"{kind}_buffer_class"] = buffer_class
    if buffer_kwargs is not None:
        defaults[f"{kind}_buffer_kwargs"] = dict(buffer_kwargs)
    if policy is None:
        policy = (
            "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
        )
    return algorithm(policy, env, **{"seed": 0, "device": "cpu", **defaults, **options})


def weights(model):
    return {name: tensor.clone() for name, tensor in model.policy.state_dict().items()}


def learn(model):
    return model.learn(48)


def assert_same_weights(ours, theirs, run=learn):
    """`ours` and `theirs` each make a seeded model; `run` trains one and returns it (or another).

    Returns our trained model.
    """
    results = []
    for make in (theirs, ours):
        model = make()
        before = weights(model)
        model = run(model)
        results.append(weights(model))
    moved = [name for name, tensor in results[1].items() if not torch.equal(tensor, before[name])]
    assert any("features_extractor" in name for name in moved) or not any(
        "features_extractor" in name for name in before
    ), "training did not move the layers that read the observations"
    assert moved, "training did not move the weights"
    assert all(tensor.isfinite().all() for tensor in results[1].values())
    assert_same_bits(results[1], results[0], "weights")
    return model


def assert_trains_identically(
    algorithm, make_env, buffer_class, buffer_kwargs=None, run=learn, **options
):
    """For example `assert_trains_identically(DQN, lambda: toy_env("grey"), ReplayBuffer)`."""
    model = assert_same_weights(
        lambda: new_model(algorithm, make_env(), buffer_class, buffer_kwargs, **options),
        lambda: new_model(algorithm, make_env(), **options),
        run,
    )
    is_off_policy = isinstance(model, OffPolicyAlgorithm)
    assert type(model.replay_buffer if is_off_policy else model.rollout_buffer) is buffer_class
    return model
