"""The keyword options that every buffer takes."""

import os
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any, Literal, TypeAlias, TypedDict

from torchxb._core.backends import BACKENDS, Backend
from torchxb._core.codecs import Codec

Storage: TypeAlias = Literal["host", "device"]
Directory: TypeAlias = str | os.PathLike[str] | None


class OptionValues(TypedDict, total=False):
    """The types of the options, for signatures that take them as `**options`."""

    codec: str | Mapping[str, str]
    backend: Backend
    storage: Storage
    pin_memory: bool | None
    max_bytes: float | None
    directory: Directory


@dataclass(frozen=True)
class Options:
    """The options, checked. docs/options.md says what each one does."""

    codec: str | Mapping[str, str] = "auto"
    backend: Backend = "auto"
    storage: Storage = "host"
    pin_memory: bool | None = None
    max_bytes: float | None = None
    directory: Directory = None

    def __post_init__(self) -> None:
        if isinstance(self.codec, Mapping):
            object.__setattr__(self, "codec", dict(self.codec))
        for text in self.codec.values() if isinstance(self.codec, Mapping) else [self.codec]:
            Codec(text)
        if self.backend not in BACKENDS:
            raise ValueError(f"unknown backend {self.backend!r}: use one of {', '.join(BACKENDS)}")
        if self.storage not in ("host", "device"):
            raise ValueError(f"unknown storage {self.storage!r}: use 'host' or 'device'")
        if self.pin_memory not in (None, True, False):
            raise ValueError(f"pin_memory is True, False or None, not {self.pin_memory!r}")
        if self.max_bytes is not None:
            object.__setattr__(self, "max_bytes", _byte_count(self.max_bytes))
        if self.directory is not None:
            object.__setattr__(self, "directory", _absolute(self.directory))

    def saved(self) -> dict[str, Any]:
        """The options that files and pickles keep. A directory is one machine's, so it is not."""
        return {name: value for name, value in asdict(self).items() if name != "directory"}

    @classmethod
    def from_saved(cls, saved: Mapping[str, Any]) -> "Options":
        """Raises TypeError for a directory: a file must not choose where anything is written."""
        return cls(**saved, directory=None)

    @property
    def byte_limit(self) -> int | None:
        """`max_bytes`, typed as the whole number that it is once checked."""
        return None if self.max_bytes is None else int(self.max_bytes)

    def codec_for(self, field: str) -> Codec:
        if isinstance(self.codec, Mapping):
            # The longest name counts, so a field's own codec overrides that of its dict.
            names = [name for name in self.codec if _covers(name, field)]
            return Codec(self.codec[max(names, key=lambda n: len(str(n)))] if names else "auto")
        return Codec(self.codec)

    def check_fields(self, fields: Collection[str]) -> None:
        """Refuses a codec for a field that does not exist."""
        for name in self.codec if isinstance(self.codec, Mapping) else ():
            if not any(_covers(name, field) for field in fields):
                raise ValueError(
                    f"codec names the field {name!r}, but the fields are "
                    + ", ".join(map(repr, fields))
                )


def _covers(name: str, field: str) -> bool:
    """Whether a name is the field's own, or that of a dict which the field is nested in."""
    return name == field or str(field).startswith(f"{name}/")


def _absolute(directory: object) -> str:
    """Makes the path independent of a later change of the working directory."""
    if not isinstance(directory, (str, os.PathLike)) or not os.fspath(directory):
        raise ValueError(f"directory is the path of a folder or None, not {directory!r}")
    return os.path.abspath(os.path.expanduser(os.fsdecode(directory)))


def _byte_count(value: object) -> int:
    """Accepts floats, since people write a budget as 2e9."""
    if isinstance(value, bool) or not isinstance(value, Real) or not 1 <= float(value) < 2**63:
        raise ValueError(f"max_bytes is a positive number of bytes or None, not {value!r}")
    return int(float(value))
