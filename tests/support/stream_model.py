"""A plain model of a TensorBuffer's ids, streams and episodes, made of lists."""

import numpy as np
import pytest

from torchxb._sampling import episodes, sequences, steps, streams


class StreamModel:
    """Knows the stream and the `done` flag of every id ever issued, and what else ends episodes."""

    def __init__(self, capacity, streams):
        self.capacity, self.streams = capacity, streams
        self.stream, self.done, self.cleared = [], [], 0
        self.recorded = set()  # the ids after which an end was recorded
        self.automatic = set()  # the ids after which only "auto" sees an end

    @property
    def ids(self):
        return range(max(self.cleared, len(self.done) - self.capacity), len(self.done))

    def extend(self, done, stream=None):
        """Returns the batch that a buffer should be given."""
        ids = np.arange(len(self.done), len(self.done) + len(done))
        self.stream += list(
            np.broadcast_to(ids % self.streams if stream is None else stream, len(ids))
        )
        self.done += map(bool, done)
        return {"id": ids, "done": np.array(done, bool)}

    def clear(self):
        self.cleared = len(self.done)

    def newest(self):
        """By stream, the id of its newest stored item."""
        return {self.stream[i]: i for i in self.ids}

    def end_episodes(self, streams=None):
        self.recorded |= {i for s, i in self.newest().items() if streams is None or s in streams}

    def episodes(self, boundary="done"):
        """The stored part of each episode, as a list of ids."""
        episodes, current = [], {}
        for i in self.ids:
            if self.stream[i] not in current:
                episodes.append(current.setdefault(self.stream[i], []))
            current[self.stream[i]].append(i)
            is_end = self.done[i] or i in self.recorded
            if boundary and (is_end or (boundary == "auto" and i in self.automatic)):
                del current[self.stream[i]]
        return episodes

    def windows(self, length, boundary="done"):
        episodes = self.episodes(boundary)
        return sorted(e[at : at + length] for e in episodes for at in range(len(e) - length + 1))

    def around(self, offsets, boundary="done"):
        """For each stored id, the ids at these offsets, and which of those are padding."""
        found = {}
        for episode in self.episodes(boundary):
            for at, anchor in enumerate(episode):
                places = [min(max(at + offset, 0), len(episode) - 1) for offset in offsets]
                is_pad = [not 0 <= at + offset < len(episode) for offset in offsets]
                found[anchor] = [episode[place] for place in places], is_pad
        return [found[i][0] for i in self.ids], [found[i][1] for i in self.ids]


def assert_like_model(buffer, model, length, boundary):
    """Compares the episodes, the offsets and the windows of `length`."""
    assert buffer.ids == model.ids
    assert [ids.tolist() for ids in buffer.episodes(boundary)] == model.episodes(boundary)
    if not model.ids:
        return
    for offsets in [-9, -2, -1, 0, 1, 3, 11], [-2, 3]:
        batch, is_pad = buffer.get_around(buffer.ids, {"id": offsets}, boundary)
        assert (batch["id"].tolist(), is_pad["id"].tolist()) == model.around(offsets, boundary)
    if expected := model.windows(length, boundary):
        batch, ids = buffer.sample_sequences(25 * len(expected), length, boundary, "id", True)
        assert np.unique(ids, axis=0).tolist() == expected
        assert batch["id"].equal(ids)
    else:
        with pytest.raises(ValueError, match=f"no sequence of {length} fits"):
            buffer.sample_sequences(1, length, boundary)


def use_small_parts(monkeypatch, seed):
    """Makes small buffers take the paths of large ones, and which of them depends on the seed."""
    monkeypatch.setattr(sequences, "_DRAWS_A_WINDOW", [(), (2, 8)][seed % 3 == 0])
    monkeypatch.setattr(steps, "_DRAWS_FROM_THE_INDEX", [(), (1, 8)][seed % 4 > 0])
    monkeypatch.setattr(steps, "_MOST_ITEMS", [13, 1000][seed % 2])
    monkeypatch.setattr(steps, "_BLOCK_ITEMS", 4)
    monkeypatch.setattr(streams, "_ITEMS_A_PART", 13)
    monkeypatch.setattr(episodes, "_NEAR_OFFSETS", 4)
    monkeypatch.setattr(episodes, "_MOST_CHANGED_FLAGS", [2, 100][seed % 5 > 0])
