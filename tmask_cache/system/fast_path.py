"""Quicker ways that only a GPU can run. Few machines can test them, so each proves itself where it is used."""

import threading
from collections.abc import Callable

from tmask_cache.system.progress import log


class FastPath:
    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._usable: bool | None = None
        self._calls = 0

    def usable(self, agrees: Callable[[], bool]) -> bool:
        """The first call runs `agrees`, which compares the fast way with the plain one on the input at hand.

        Running out of memory decides nothing, since the check needs more than either way alone. The answer is then
        no for now, and calls 2, 4, 8 and so on check again.
        """
        with self._lock:
            self._calls += 1
            if self._usable is None and self._calls.bit_count() == 1:
                self._check(agrees)
            return bool(self._usable)

    def _check(self, agrees: Callable[[], bool]) -> None:
        try:
            if agrees():
                self._usable = True
            else:
                self.step_aside("its result differs from the plain way's")
        except Exception as error:
            from tmask_cache.system.hardware import out_of_memory  # Here, so that a decoder loads without PyTorch.

            if not out_of_memory(error):
                self.step_aside(f"{type(error).__name__}: {error}".strip().partition("\n")[0])

    def step_aside(self, cause: str) -> None:
        if self._usable is not False:
            log.info(f"{self._name} is not used here ({cause}). Going on without it.")
        self._usable = False
