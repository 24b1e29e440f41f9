"""Starts a Ray of its own that talks to this machine alone, for examples, benchmarks and tests.

A plain `ray.init()` listens on the network, and asks cloud metadata addresses what it runs on even
with usage statistics off.
"""

import atexit
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from unittest.mock import patch

SETTINGS = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def local_ray(cpus: int = 4) -> Iterator[None]:
    """Import Ray only inside this block: it reads its settings when it is first imported."""
    if "ray" in sys.modules and sys.modules["ray"]._private.ray_constants.ENABLE_RAY_CLUSTER:
        raise RuntimeError("Ray was imported before local_ray(), and would use the network")
    # Workers find modules where this process does.
    paths = os.pathsep.join(map(os.path.abspath, sys.path))
    with patch.dict(os.environ, SETTINGS, HOME=_home(), PYTHONPATH=paths):
        import ray

        try:
            ray.init(
                address="local",
                include_dashboard=False,
                num_cpus=cpus,
                object_store_memory=1 << 29,
            )
            yield
        finally:
            ray.shutdown()


@cache
def _home() -> str:
    """One for the whole process: a second Ray looks in there for the first one's token."""
    home = tempfile.mkdtemp(prefix="ray")
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    # With a cluster's configuration to read, Ray does not ask which cloud this is.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return home
