"""The store now does this work itself. This goes once `Ring.update` no longer calls it."""


class Sweep:
    bytes_encoded = 0

    def __init__(self, *_: object) -> None:
        pass

    def follow_update(self, *_: object) -> None:
        pass
