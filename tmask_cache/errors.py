"""The errors that a user can fix. The command line prints them without a traceback."""

from collections.abc import Iterable


class UserError(Exception):
    """Names the thing, what was found, what was expected and the next step."""


class CacheError(UserError):
    """Part of a token cache is absent or damaged."""


class DamagedFile(UserError):
    """A stored file is absent, or is not as it was written."""


class VideoError(UserError):
    """One video cannot be read; the others can go on."""


def some(items: Iterable[object], most: int = 8, separator: str = ", ") -> str:
    """List the first few items for a message, and count the rest."""
    listed = [str(item) for item in items]
    rest = [f"and {len(listed) - most:,} more"] if len(listed) > most else []
    return separator.join(listed[:most] + rest)
