"""Prints the resident bytes that a transition of a workload takes.

    python -m harness.footprint Crafter

It uses only torchxb's public interface, so it can measure any release.
"""

import gc
import sys
from collections import deque

import psutil

import torchxb.sb3
from harness.workload import transitions, workload


def main() -> None:
    env, steps = workload(sys.argv[1])
    deque(transitions(env, 100), 0)  # the wrappers' own working memory
    gc.collect()
    before, capacity = psutil.Process().memory_info().rss, steps * env.num_envs
    spaces = env.observation_space, env.action_space
    buffer = torchxb.sb3.ReplayBuffer(capacity, *spaces, device="cpu", n_envs=env.num_envs)
    for transition in transitions(env, steps):
        buffer.add(*transition)
    gc.collect()
    # A small buffer can fit in memory that the process had freed, and seem to take none.
    print(max(psutil.Process().memory_info().rss - before, buffer.stats().held_bytes) / capacity)


if __name__ == "__main__":
    main()
