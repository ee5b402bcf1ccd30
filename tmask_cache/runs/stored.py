"""JSON records with a format version."""

import json
from pathlib import Path
from typing import ClassVar, Self

from pydantic import BaseModel, ConfigDict

from tmask_cache.errors import UserError
from tmask_cache.system.files import check_version, write_json


class Value(BaseModel):
    model_config = ConfigDict(frozen=True, defer_build=True)


class Record(Value):
    VERSION: ClassVar[int] = 1

    def write(self, path: Path) -> None:
        write_json(path, {"format_version": self.VERSION, **self.model_dump(mode="json")})

    @classmethod
    def read(cls, path: Path) -> Self:
        try:
            content = json.loads(path.read_bytes())
            check_version(path, content["format_version"], cls.VERSION)
            return cls.model_validate(content)
        except (ValueError, LookupError, TypeError) as error:
            raise UserError(f"{path} is damaged. Delete it, and run the command that made it again.") from error
