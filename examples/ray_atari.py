"""Several Atari actors feed one DQN learner through a ShardedBuffer, on a local Ray.

    python examples/ray_atari.py [--actors 3] [--shards 2] [--updates 200] [--device cpu]

On a cluster, connect with `ray.init(address=...)` in place of `local_ray()`.
"""

import argparse
from copy import deepcopy
from itertools import islice
from typing import Any

import torch

import torchxb
from atari_player import ENVS_AN_ACTOR, Player, QNetwork
from local_ray import local_ray
from prioritized_dqn import td_errors

WRITES_A_TURN = 4


class Actor:
    """Encodes what it sees in its own process."""

    def __init__(self, buffer: Any, number: int) -> None:
        self.buffer, self.player = buffer, Player(number)

    def play(self, weights: dict[str, torch.Tensor]) -> None:
        for _ in range(WRITES_A_TURN):
            self.buffer.extend(self.player.play(weights))


def train(actors: int, shards: int, updates: int, device: str) -> torchxb.Stats:
    import ray

    from torchxb.ray import ShardedBuffer

    buffer = ShardedBuffer(1_000_000, shards=shards, streams=ENVS_AN_ACTOR, device=device)
    players = [ray.remote(Actor).remote(buffer, n) for n in range(actors)]
    q = QNetwork().to(device)
    target, optimizer = deepcopy(q), torch.optim.Adam(q.parameters(), 1e-4)

    def start(player: Any) -> Any:
        return player.play.remote({name: value.cpu() for name, value in q.state_dict().items()})

    playing = {start(player): player for player in players}
    ray.wait(list(playing), num_returns=actors)  # something to learn from
    for update, batch in enumerate(islice(buffer.batches(32), updates), 1):
        loss = td_errors(q, target, batch).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        for finished in ray.wait(list(playing), num_returns=actors, timeout=0)[0]:
            ray.get(finished)  # raises if the player did
            player = playing.pop(finished)
            playing[start(player)] = player
        if update % 50 == 0:
            target.load_state_dict(q.state_dict())
            print(f"update {update:,}: loss {loss.item():.4f}, {len(buffer):,} transitions")
    ray.get(list(playing))
    return buffer.stats()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--actors", type=int, default=3)
    parser.add_argument("--shards", type=int, default=2)
    parser.add_argument("--updates", type=int, default=200)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    with local_ray(cpus=args.actors):
        print(train(args.actors, args.shards, args.updates, args.device))
