"""What all commands share: options made from the settings classes, --workspace, --json, and how errors are shown."""

import dataclasses
import errno
import functools
import inspect
import json
import logging
import os
import sys
import typing
from collections.abc import Callable
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tmask_cache.errors import UserError
from tmask_cache.settings import Settings
from tmask_cache.system.command_line import with_workspace
from tmask_cache.system.files import user_path
from tmask_cache.workspace import Workspace

WorkspaceOption = Annotated[
    str | None,
    typer.Option(
        "--workspace", metavar="FOLDER", help="Where state lives. Default: $TMASK_WORKSPACE, else ./workspace."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and stop.")]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace a file that tmask-cache did not write.")]

shared: dict[str, Any] = {}
"""--workspace and --json, which may also stand before the command."""


class Outcome(NamedTuple):
    result: Any
    """What --json prints."""
    show: Callable[[], None]
    failed: bool = False


def command(app: typer.Typer, name: str) -> Callable[[Callable[..., Outcome]], Callable[..., Outcome]]:
    """Register a function as a command. A parameter of a settings class becomes one option for each setting."""

    def register(function: Callable[..., Outcome]) -> Callable[..., Outcome]:
        declared = inspect.signature(function).parameters
        groups = {
            p.name: p.annotation
            for p in declared.values()
            if inspect.isclass(p.annotation) and issubclass(p.annotation, Settings)
        }
        parameters = [p for p in declared.values() if p.name not in (*groups, "workspace")]
        for kind in groups.values():
            parameters += [_option(key, field, key in kind.refused) for key, field in kind.model_fields.items()]
        parameters += [_keyword("workspace", WorkspaceOption, None), _keyword("json", Json, False)]

        @functools.wraps(function)
        def run(**typed: Any) -> None:
            as_json = typed.pop("json") or shared.get("json", False)
            workspace = shared["workspace"] = typed.pop("workspace") or shared.get("workspace")
            if workspace is None and typed.get("run"):
                shared["workspace"] = _other_workspace(typed["run"])
            _log_to_standard_error()
            try:
                for parameter, kind in groups.items():
                    values = {key: typed.pop(key) for key in kind.model_fields}
                    typed[parameter] = kind(**{key: value for key, value in values.items() if value is not None})
                outcome = function(**typed, **({"workspace": workspace} if "workspace" in declared else {}))
            except (UserError, OSError) as error:
                _fail(error, as_json)
            if as_json:
                _print_json(outcome.result)
            else:
                with redirect_stdout(_Pasteable(sys.stdout)):
                    outcome.show()
            if outcome.failed:
                raise typer.Exit(1)

        parameters = [p.replace(kind=inspect.Parameter.KEYWORD_ONLY) for p in parameters]
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run.__annotations__ = {p.name: p.annotation for p in parameters}
        app.command(name, short_help=function.__doc__)(run)
        return function

    return register


def _keyword(name: str, annotation: Any, default: Any) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)


def _option(name: str, field: FieldInfo, hidden: bool = False) -> inspect.Parameter:
    """Every option defaults to None, so that the settings class knows what was left out."""
    kind, origin, members = field.annotation, typing.get_origin(field.annotation), typing.get_args(field.annotation)
    choices: tuple[str, ...] = tuple(field.examples or ())
    if origin is dict:
        kind = list[str]
    elif origin is tuple:
        kind, choices = list[str], typing.get_args(members[0])
    elif origin is typing.Literal:
        kind, choices = str, members
    elif choices:
        kind = str
    elif members:
        kind = members[0]
    default = "" if field.default in (None, (), {}, False) else f"  [default: {field.default}]"
    option = typer.Option(
        f"--{name.replace('_', '-')}",
        help=f"{field.description}{default}",
        metavar="|".join(choices) or {tuple: "NAME", dict: "NAME=VALUE"}.get(origin),  # type: ignore[arg-type]
        hidden=hidden,
        autocompletion=(lambda: list(choices)) if choices else None,
    )
    return _keyword(name, Annotated[kind | None, option], None)  # type: ignore[operator]


def _other_workspace(run: str) -> Path | None:
    """A run that is given by its folder brings its workspace along."""
    beside = Workspace(user_path(run).parent.parent)
    brought = os.path.isdir(user_path(run)) and beside.manifest.exists()  # noqa: PTH112 (a name may be too long)
    return beside.root if brought and beside.root.resolve() != Workspace().root.resolve() else None


def _pasteable(text: str) -> str:
    """All output passes here, so that no message has to know how the workspace was named."""
    return with_workspace(text, shared.get("workspace"))


class _Pasteable:
    def __init__(self, stream: typing.TextIO) -> None:
        self._stream = stream

    def write(self, text: str) -> int:
        return self._stream.write(_pasteable(text))

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def plain(value: Any) -> Any:
    """A result in the types that JSON has."""
    if isinstance(value, BaseModel):
        value = value.model_dump(mode="json")
    elif dataclasses.is_dataclass(value):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return _pasteable(value) if isinstance(value, str) else str(value) if isinstance(value, Path) else value


def _print_json(result: Any) -> None:
    print(json.dumps(plain(result)))


def _fail(error: Exception, as_json: bool) -> typing.NoReturn:
    message = str(error)
    if isinstance(error, OSError):
        remedy = (
            "Nothing is lost. Free some space and run the command again: it resumes."
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            else ""
        )
        message = f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}. {remedy}".strip()
    print(f"Error: {_pasteable(message)}", file=sys.stderr)
    if as_json:
        _print_json({**plain(getattr(error, "result", {})), "error": message})
    raise typer.Exit(1) from None


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tmask_cache.system.progress import console

        console.print(_pasteable(record.getMessage()))


def _log_to_standard_error() -> None:
    logger = logging.getLogger("tmask_cache")
    logger.handlers, logger.propagate = [_Notes()], False
    logger.setLevel(logging.INFO)
