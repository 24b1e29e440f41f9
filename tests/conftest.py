"""Settings and fixtures for every test. Their helpers are in support/."""

import os

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import local_ray

# Importing TorchRL imports Ray, which reads then whether it may use the network.
os.environ.update(local_ray.SETTINGS)

pytest.register_assert_rewrite("oracle", "training")

torch.set_num_threads(1)

# The same examples on every run. `--hypothesis-profile=hunt` tries many more, and new ones.
_UNTIMED = {"deadline": None, "database": None, "suppress_health_check": list(HealthCheck)}
settings.register_profile("seeded", derandomize=True, max_examples=60, **_UNTIMED)
settings.register_profile("hunt", derandomize=False, max_examples=1000, **_UNTIMED)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seed_global_generators():
    np.random.seed(0)
    torch.manual_seed(0)


@pytest.fixture(params=["native", "numpy"])
def backend(request):
    """Runs a test on each of the host's back ends."""
    return request.param
