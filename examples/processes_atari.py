"""Atari actors in processes of their own feed one prioritised DQN learner, through `share()`.

python examples/processes_atari.py [--actors 3] [--updates 200] [--device cpu]
"""

import argparse
import multiprocessing
import time
from copy import deepcopy
from multiprocessing.synchronize import Event

import numpy as np
import torch

import torchxb
from atari_player import ENVS_AN_ACTOR, STEPS_A_WRITE, Player, QNetwork
from prioritized_dqn import td_errors

BATCH, LEARNING_STARTS, UPDATES_BETWEEN_COPIES = 32, 200, 50


def act(buffer: torchxb.TensorBuffer, number: int, published: QNetwork, stop: Event) -> None:
    torch.set_num_threads(1)
    player = Player(number)
    # Each environment of each actor has a stream of its own.
    streams = np.tile(number * ENVS_AN_ACTOR + np.arange(ENVS_AN_ACTOR), STEPS_A_WRITE)
    while not stop.is_set():
        buffer.extend(player.play(published.state_dict()), streams)


def train(actors: int, updates: int, device: str) -> torchxb.Stats:
    buffer = torchxb.TensorBuffer(1_000_000, streams=actors * ENVS_AN_ACTOR, device=device).share()
    sampler = torchxb.PrioritizedSampler(buffer)
    published = QNetwork().share_memory()  # the weights that the actors play with
    q, target = deepcopy(published).to(device), deepcopy(published).to(device)
    optimizer = torch.optim.Adam(q.parameters(), 1e-4)

    context = multiprocessing.get_context("spawn")
    stop = context.Event()
    processes = [
        context.Process(target=act, args=(buffer, number, published, stop), daemon=True)
        for number in range(actors)
    ]
    for process in processes:
        process.start()
    while len(buffer) < LEARNING_STARTS and any(process.is_alive() for process in processes):
        time.sleep(0.1)

    for update in range(1, updates + 1):
        batch, ids, weights = sampler.sample(BATCH, beta=0.4 + 0.6 * update / updates)
        errors = td_errors(q, target, batch)
        loss = (weights * errors.square()).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        sampler.update(ids, errors.abs() + 1e-6)
        if update % UPDATES_BETWEEN_COPIES == 0:
            target.load_state_dict(q.state_dict())
            published.load_state_dict(q.state_dict())
            print(f"update {update:,}: loss {loss.item():.4f}, {len(buffer):,} transitions")

    stop.set()
    for process in processes:
        process.join()
    return buffer.stats()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    print(train(args.actors, args.updates, args.device))
