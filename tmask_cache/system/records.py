"""What functions return, and JSON records with a format version and a checksum."""

import dataclasses
import json
from collections.abc import Iterable, Sized
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

from pydantic import BaseModel, ConfigDict

from tmask_cache.errors import DamagedFile
from tmask_cache.system.files import check_version, digest, write_json

T = TypeVar("T")
_LONGEST_VALUE = 100


def brief(kind: object, values: Iterable[tuple[str | None, Any]]) -> str:
    """A repr that counts what is long, so that a result fits a notebook's line or two."""

    def shown(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.4g}"
        if hasattr(value, "shape"):
            return f"<array {tuple(value.shape)}>"
        if isinstance(value, Sized) and not isinstance(value, str):
            return repr(value) if len(value) <= 8 and len(repr(value)) < _LONGEST_VALUE else f"<{len(value):,} items>"
        return repr(str(value) if isinstance(value, Path) else value)

    listed = ", ".join(f"{name}={shown(value)}" for name, value in values if value is not None)
    return f"{type(kind).__name__}({listed})"


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
def result(kind: type[T]) -> type[T]:
    """A frozen dataclass with a brief repr, unless it has a repr of its own."""
    if "__repr__" not in vars(kind):
        kind.__repr__ = lambda self: brief(self, vars(self).items())  # type: ignore[method-assign]
    return dataclasses.dataclass(frozen=True, repr=False)(kind)


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)

    def __repr__(self) -> str:
        return brief(self, self.__repr_args__())

    __str__ = __repr__


class Record(Value):
    VERSION: ClassVar[int] = 1

    def write(self, path: Path) -> None:
        content = {"format_version": self.VERSION, **self.model_dump(mode="json")}
        write_json(path, {**content, "checksum": digest(content)})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            check_version(path, content["format_version"], cls.VERSION)
            # The first release wrote no checksum.
            if content.pop("checksum", None) not in (None, digest(content)):
                raise ValueError("it fails its checksum")
            return cls.model_validate(content)
        except (ValueError, LookupError, TypeError) as error:
            raise DamagedFile(f"{path} is damaged. Delete it, and run the command that made it again.") from error
