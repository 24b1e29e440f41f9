"""A plain model of a TensorBuffer's ids, streams and episodes, made of lists."""

import numpy as np


class StreamModel:
    """Knows the stream and the `done` flag of every id ever issued."""

    def __init__(self, capacity, streams):
        self.capacity, self.streams = capacity, streams
        self.stream, self.done, self.cleared = [], [], 0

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

    def episodes(self, boundary="done"):
        """The stored part of each episode, as a list of ids."""
        episodes, current = [], {}
        for i in self.ids:
            if self.stream[i] not in current:
                episodes.append(current.setdefault(self.stream[i], []))
            current[self.stream[i]].append(i)
            if boundary and self.done[i]:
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
