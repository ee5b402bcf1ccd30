"""A user's own code, named as `module:name`."""

import inspect
import pkgutil
import sys
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from tmask_cache.errors import UserError
from tmask_cache.system.files import digest

# By name and id, since a callable object need not be hashable. Each is kept alive, so that its id stays its own.
_DIGESTS: dict[tuple[str, int], tuple[Any, str]] = {}


def import_named(name: str, what: str) -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        raise UserError(
            f"The {what} {name} cannot be imported: {error}. Define it at the top level of a module that is on "
            "PYTHONPATH."
        ) from error


def source_digest(name: str, code: Any) -> str:
    """Changes when the user edits their code and imports it again, so that an old run is not reused for it."""
    if (name, id(code)) not in _DIGESTS:
        _DIGESTS[name, id(code)] = code, digest(_source(name, code))
    return _DIGESTS[name, id(code)][1]


def _source(name: str, code: Any) -> str:
    module, _, attribute = name.partition(":")
    try:
        if getattr(code, "__qualname__", None) == attribute:
            return inspect.getsource(code if code.__module__ == "__main__" else sys.modules[code.__module__])
        # A partial, a closure or an object gets its arguments in one module, and may be defined in another.
        return "".join(inspect.getsource(sys.modules[m]) for m in (module, getattr(code, "func", code).__module__))
    except (OSError, TypeError, AttributeError, KeyError):
        # What was typed at a prompt may have no source to compare, so each definition counts as new.
        return uuid.uuid4().hex


def takes_option(code: Callable[..., Any], given_first: int, name: str) -> bool:
    """Whether `code`, after its first positional arguments, takes this keyword."""
    try:
        inspect.signature(code).bind_partial(*[None] * given_first, **{name: None})
    except TypeError:
        return False
    return True


def check_options(code: Callable[..., Any], given_first: int, options: Iterable[str], what: str, flag: str) -> None:
    try:
        inspect.signature(code).bind(*[None] * given_first, **dict.fromkeys(options))
    except TypeError as error:
        bare = [p.replace(annotation=p.empty) for p in inspect.signature(code).parameters.values()]
        raise UserError(
            f"{what} takes ({', '.join(map(str, bare))}), which does not fit: {error}. Its options are given as "
            f"{flag} NAME=VALUE."
        ) from None


@contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """What is drawn inside follows from `seed`, and the caller's random numbers are left as they were."""
    generators = [torch.default_generator]
    if device.type == "cuda":
        generators.append(torch.cuda.default_generators[device.index])
    elif device.type == "mps":
        generators.append(torch.mps._get_default_mps_generator())
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(seed)
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
