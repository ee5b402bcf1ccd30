"""What all commands share: options made from the settings classes, --workspace, --json, and how errors are shown."""

import dataclasses
import errno
import functools
import inspect
import json
import logging
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from tmask_cache.errors import UserError
from tmask_cache.settings import Settings

WorkspaceOption = Annotated[
    str | None,
    typer.Option(
        "--workspace", metavar="FOLDER", help="Where state lives. Default: $TMASK_WORKSPACE, else ./workspace."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object instead of tables.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Say what would be done, and stop.")]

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
        own = inspect.signature(function).parameters
        groups = {
            p.name: p.annotation
            for p in own.values()
            if inspect.isclass(p.annotation) and issubclass(p.annotation, Settings)
        }
        parameters = [p for p in own.values() if p.name not in (*groups, "workspace")]
        parameters += [_option(key, field) for kind in groups.values() for key, field in kind.model_fields.items()]
        parameters += [_keyword("workspace", WorkspaceOption, None), _keyword("json", Json, False)]

        @functools.wraps(function)
        def run(**typed: Any) -> None:
            as_json = typed.pop("json") or shared.get("json", False)
            workspace = shared["workspace"] = typed.pop("workspace") or shared.get("workspace")
            _log_to_standard_error()
            try:
                for parameter, kind in groups.items():
                    values = {key: typed.pop(key) for key in kind.model_fields}
                    typed[parameter] = kind(**{key: value for key, value in values.items() if value is not None})
                outcome = function(**typed, **({"workspace": workspace} if "workspace" in own else {}))
            except (UserError, OSError) as error:
                _fail(error, as_json)
            print(json.dumps(outcome.result, default=_plain)) if as_json else outcome.show()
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


def _option(name: str, field: FieldInfo) -> inspect.Parameter:
    """Every option defaults to None, so that the settings class knows what was left out."""
    kind, origin, members = field.annotation, typing.get_origin(field.annotation), typing.get_args(field.annotation)
    choices: tuple[str, ...] = tuple(field.examples or ())
    if origin is dict:
        kind = list[str]
    elif origin is tuple:
        kind, choices = list[str], typing.get_args(members[0])
    elif origin is typing.Literal:
        kind, choices = str, members
    elif members:
        kind = members[0]
    default = "" if field.default in (None, (), {}, False) else f"  [default: {field.default}]"
    option = typer.Option(
        f"--{name.replace('_', '-')}",
        help=f"{field.description}{default}",
        metavar="|".join(choices) or {tuple: "NAME", dict: "NAME=VALUE"}.get(origin),  # type: ignore[arg-type]
        autocompletion=(lambda: list(choices)) if choices else None,
    )
    return _keyword(name, Annotated[kind | None, option], None)  # type: ignore[operator]


def _plain(value: Any) -> Any:
    if isinstance(value, BaseModel):
        return value.model_dump(mode="json")
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Path):
        return str(value)
    raise TypeError(f"{type(value)} has no JSON form")


def _fail(error: Exception, as_json: bool) -> typing.NoReturn:
    message = str(error)
    if isinstance(error, OSError):
        remedy = (
            "Free some space and run the command again: it resumes."
            if error.errno in (errno.ENOSPC, errno.EDQUOT)
            else ""
        )
        message = f"{error.strerror or error}{f': {error.filename}' if error.filename else ''}. {remedy}".strip()
    print(f"Error: {message}", file=sys.stderr)
    if as_json:
        partial = _plain(error.result) if hasattr(error, "result") else {}
        print(json.dumps({**partial, "error": message}, default=_plain))
    raise typer.Exit(1) from None


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tmask_cache.system.progress import console

        console.print(record.getMessage())


def _log_to_standard_error() -> None:
    logger = logging.getLogger("tmask_cache")
    logger.handlers, logger.propagate = [_Notes()], False
    logger.setLevel(logging.INFO)
