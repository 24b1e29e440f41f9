"""Each DataLoader worker, epoch, fork and rank draws its own batches, and a seeded run repeats."""

import copy
import multiprocessing
import pickle
import sys
from collections import defaultdict

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from torchxb import PrioritizedSampler, TensorBuffer
from torchxb._sampling import randomness

pytestmark = pytest.mark.filterwarnings("ignore:.*(use of fork|This DataLoader will create)")

WITH_REPLACEMENT = ["sample", "sequences", "priorities", "loaded", "converted", "copied"]


def numbered(seed=0):
    buffer = TensorBuffer(1000, seed=seed)
    buffer.extend(np.arange(1000))
    return buffer


class Draws(IterableDataset):
    """Yields what one worker draws in one epoch, in every way."""

    def __init__(self, path):
        self.buffer, self.path = numbered(), path
        self.sampler, self.reseeded = PrioritizedSampler(self.buffer), numbered()
        self.buffer.save(path)

    def __iter__(self):
        buffer = self.buffer
        buffer.sample(1 + 5 * get_worker_info().id)  # This must not disturb the common order.
        self.reseeded.seed(7)
        draws = {
            "converted": buffer.converted().sample(8),
            "copied": copy.copy(buffer).sample(8),
            "loaded": TensorBuffer.load(self.path).sample(8),
            "sample": buffer.sample(8),
            "sequences": buffer.sample_sequences(8, 2, None)[:, 0],
            "priorities": self.sampler.sample(8)[1],
            "order": torch.cat(list(buffer.minibatches(300))),
            "seed()": self.reseeded.sample(8),
            "made with a seed": numbered(7).sample(8),
            "loaded with a seed": TensorBuffer.load(self.path, seed=7).sample(8),
            "converted with a seed": buffer.converted(seed=7).sample(8),
        }
        yield {name: str(drawn.tolist()) for name, drawn in draws.items()}


def two_epochs(dataset, **options):
    """For each way of drawing: the first epoch's two workers, and then the second's."""
    torch.manual_seed(0)
    loader, draws = DataLoader(dataset, None, num_workers=2, **options), defaultdict(list)
    for drawn in [*loader, *loader]:
        for name, ids in drawn.items():
            draws[name].append(ids)
    return draws


@pytest.mark.parametrize("is_persistent", [False, True], ids=["new workers", "persistent"])
@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_and_epochs_draw_their_own_and_a_seeded_run_repeats(
    method, is_persistent, tmp_path
):
    dataset, options = Draws(tmp_path / "saved"), {"persistent_workers": is_persistent}
    draws = two_epochs(dataset, multiprocessing_context=method, **options)
    for name in WITH_REPLACEMENT:
        assert len(set(draws[name])) == 4, name
    first, same, second, same_again = draws["order"]
    assert first == same != second == same_again
    for name in draws.keys() - {*WITH_REPLACEMENT, "order"}:
        assert draws[name] == [str(numbered(7).sample(8).tolist())] * 4, name
    assert two_epochs(dataset, multiprocessing_context="fork", **options) == draws
    assert torch.equal(dataset.buffer.sample(8), numbered().sample(8))


class Samples(IterableDataset):
    def __init__(self, draw):
        self.draw = draw

    def __iter__(self):
        yield {"ids": str(self.draw().tolist())}


@pytest.mark.parametrize("is_persistent", [False, True], ids=["new workers", "persistent"])
@pytest.mark.parametrize("how", ["converted", "deepcopy", "unpickled"])
def test_copies_made_in_each_epoch_draw_their_own_and_share_an_order(how, is_persistent):
    buffer, pickled = numbered(), pickle.dumps(numbered())
    make = {
        "converted": buffer.converted,
        "deepcopy": lambda: copy.deepcopy(buffer),
        "unpickled": lambda: pickle.loads(pickled),
    }[how]

    def order():
        if get_worker_info().id:
            buffer.sample(3)
        return next(make().minibatches(8))

    options = {"multiprocessing_context": "fork", "persistent_workers": is_persistent}
    assert len(set(two_epochs(Samples(lambda: make().sample(8)), **options)["ids"])) == 4
    first, same, second, same_again = two_epochs(Samples(order), **options)["ids"]
    assert first == same != second == same_again


def test_the_buffer_s_seed_still_counts_in_a_worker():
    def draws(seed):
        buffer = numbered(seed)
        return two_epochs(Samples(lambda: buffer.sample(8)), multiprocessing_context="fork")["ids"]

    assert len({*draws(1), *draws(2)}) == 8


def test_sb3_s_buffers_follow_numpy_s_global_generator_which_torch_seeds_in_each_worker():
    from gymnasium import spaces

    from torchxb.sb3 import ReplayBuffer

    buffer, obs = ReplayBuffer(200, spaces.Box(0, 1, (1,)), spaces.Discrete(2), "cpu"), np.zeros(1)
    for step in range(200):
        buffer.add(obs, obs, np.zeros(1), np.array([step]), np.zeros(1), [{}])
    dataset = Samples(lambda: buffer.sample(8).rewards)
    draws = two_epochs(dataset, multiprocessing_context="fork")
    assert len(set(draws["ids"])) == 4
    assert two_epochs(dataset, multiprocessing_context="fork") == draws


def test_outside_workers_a_seed_gives_the_draws_of_pcg64():
    expected = np.random.RandomState(np.random.PCG64(3)).randint(0, 1000, 8, np.int64)
    assert numbered(3).sample(8).tolist() == expected.tolist()


@pytest.mark.parametrize("seed", [0, 1, 2])
def test_a_new_seed_is_honoured_wherever_it_is_given(seed, tmp_path):
    buffer, path = numbered(99), tmp_path / "saved"
    PrioritizedSampler(buffer).save(path)
    others = [
        buffer.converted(seed=seed),
        TensorBuffer.load(path, seed=seed),
        PrioritizedSampler.load(path, seed=seed).buffer,
    ]
    buffer.seed(seed)
    for each in (buffer, *others):
        assert torch.equal(each.sample(8), numbered(seed).sample(8))


def test_with_no_new_seed_copies_go_on_from_the_same_state(tmp_path):
    buffer = numbered()
    buffer.sample(3)
    buffer.save(tmp_path / "saved")
    loads = [TensorBuffer.load(tmp_path / "saved") for _ in range(2)]
    copies = [buffer.converted(), pickle.loads(pickle.dumps(buffer)), *loads]
    with pytest.raises(ValueError, match="non-negative"):
        buffer.seed(-1)
    order, expected = next(buffer.minibatches(8)), buffer.sample(8)
    for each in copies:
        assert torch.equal(next(each.minibatches(8)), order)
        assert torch.equal(each.sample(8), expected)


def in_forks(work, count=2):
    """What `work(number)` returns in each of some forked processes."""
    context, results = multiprocessing.get_context("fork"), []
    pipes = [context.Pipe() for _ in range(count)]
    forks = [
        context.Process(target=lambda n=n: pipes[n][1].send(work(n))) for n in range(len(pipes))
    ]
    for fork in forks:
        fork.start()
    for fork, (pipe, _) in zip(forks, pipes, strict=True):
        fork.join(60)
        assert fork.exitcode == 0
        results.append(pipe.recv())
    return results


def batch_and_order(buffer, earlier_draws=0):
    batch = buffer.sample(8).tolist()
    buffer.sample(earlier_draws)
    return str(batch), next(buffer.minibatches(8)).tolist()


def test_forks_draw_their_own_in_one_order_and_a_seeded_run_repeats(tmp_path):
    def run():
        buffer = numbered()
        return in_forks(lambda n: batch_and_order(buffer, 5 * n))

    numbered().save(tmp_path / "saved")
    loaded = in_forks(lambda n: batch_and_order(TensorBuffer.load(tmp_path / "saved"), 5 * n))
    for (first, order), (second, same_order) in run(), loaded:
        assert len({first, second, batch_and_order(numbered())[0]}) == 3
        assert order == same_order
    assert run() == run()
    assert in_forks(lambda _: batch_and_order(numbered(7))) == [batch_and_order(numbered(7))] * 2


@pytest.mark.parametrize("saved_by", [None, "0"])
def test_ranks_draw_their_own_from_one_file_and_go_on_from_their_own(
    saved_by, monkeypatch, tmp_path
):
    monkeypatch.setenv("WORLD_SIZE", "3")
    if saved_by:
        monkeypatch.setenv("RANK", saved_by)
    numbered().save(tmp_path / "saved")
    batches, orders, in_workers = set(), [], set()
    for rank in 0, 1, 2, 1:
        monkeypatch.setenv("RANK", str(rank))
        buffer = TensorBuffer.load(tmp_path / "saved")
        dataset = Samples(lambda buffer=buffer: buffer.sample(8))
        torch.manual_seed(0)
        loader = DataLoader(dataset, None, num_workers=1, multiprocessing_context="fork")
        in_workers |= {drawn["ids"] for drawn in loader}
        batch, order = batch_and_order(buffer, 5 * rank)
        batches.add(batch)
        orders.append(order)
        buffer.save(tmp_path / "own")
        assert batch_and_order(TensorBuffer.load(tmp_path / "own")) == batch_and_order(buffer)
    assert len(batches) == len(in_workers) == 3
    assert orders == [orders[0]] * 4


def test_a_rank_that_is_known_only_after_loading_counts(monkeypatch, tmp_path):
    numbered().save(tmp_path / "saved")

    def as_rank(rank):
        # As on two machines, nothing but the process group tells the ranks apart.
        randomness._forks[:] = [0]
        multiprocessing.current_process()._identity = ()
        buffer = TensorBuffer.load(tmp_path / "saved")
        first, address = buffer.sample(8).tolist(), f"file://{tmp_path}/group"
        torch.distributed.init_process_group("gloo", address, rank=rank, world_size=2)
        torch.distributed.barrier()
        return first, buffer.sample(8).tolist()

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    (before, after), (same, other) = in_forks(as_rank)
    assert before == same
    assert after != other
