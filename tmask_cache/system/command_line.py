"""Suggested commands, quoted so that a shell takes them as they are printed."""

import json
import re
import shlex
from collections.abc import Iterator, Mapping

from tmask_cache.system.files import PathLike

# A backtick inside quotes is part of a name.
_SUGGESTED = re.compile(r"""`(tmask-cache (?:'[^']*'|"[^"]*"|[^`'"\n])+)`""")


def command_line(command: str, /, *arguments: PathLike, **settings: object) -> str:
    """Settings become options. Those that are None or False are left out."""
    words = [*map(str, arguments), *(word for name, value in settings.items() for word in _option(name, value))]
    return f"tmask-cache {command} {shlex.join(words)}".rstrip()


def _option(name: str, values: object) -> Iterator[str]:
    if isinstance(values, Mapping):
        values = [f"{key}={json.dumps(value)}" for key, value in values.items()]
    for value in values if isinstance(values, tuple | list) else [values]:
        if value is not None and value is not False:
            yield f"--{name.replace('_', '-')}"
            yield from () if value is True else (str(value),)


def in_workspace(line: str, workspace: PathLike | None) -> str:
    if workspace is None or "--workspace" in shlex.split(line):
        return line
    return f"{line} --workspace {shlex.quote(str(workspace))}"


def suggested(message: str) -> list[str]:
    """The commands that a message has in backticks."""
    return _SUGGESTED.findall(message)


def with_workspace(message: str, workspace: PathLike | None) -> str:
    """The message, with the workspace named in each command that it suggests."""
    return _SUGGESTED.sub(lambda found: f"`{in_workspace(found[1], workspace)}`", message)
