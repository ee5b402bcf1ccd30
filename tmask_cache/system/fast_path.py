"""Quicker ways that only a GPU can run. Few machines can test them, so each proves itself where it is used."""

import threading
from collections.abc import Callable

from tmask_cache.system.progress import log


class FastPath:
    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._usable: bool | None = None

    def usable(self, agrees: Callable[[], bool]) -> bool:
        """The first call runs `agrees`, which compares the fast way with the plain one on the input at hand."""
        with self._lock:
            if self._usable is None:
                try:
                    cause = None if agrees() else "its result differs from the plain way's"
                except Exception as error:
                    cause = f"{type(error).__name__}: {error}".strip().partition("\n")[0]
                self._usable = True
                if cause:
                    self.step_aside(cause)
            return self._usable

    def step_aside(self, cause: str) -> None:
        if self._usable is not False:
            log.info(f"{self._name} is not used here ({cause}). Going on without it.")
        self._usable = False
