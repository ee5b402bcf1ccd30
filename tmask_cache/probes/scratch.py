"""The memory in which STEP keeps a pass's attention matrices."""

import threading
import weakref

from tmask_cache.system.buffers import Buffers


class Scratch:
    """The buffers that all probes of a process share. One pass at a time has them, from its forward to its backward."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: Buffers | None = None
        # Weak, because a graph that is dropped without a backward pass gives nothing back.
        self._lent: weakref.WeakSet[Buffers] = weakref.WeakSet()

    def borrow(self) -> Buffers | None:
        """None while an earlier pass still has them."""
        with self._lock:
            if self._lent:
                return None
            buffers, self._idle = self._idle or Buffers(), None
            self._lent.add(buffers)
            return buffers

    def give_back(self, buffers: Buffers) -> None:
        with self._lock:
            self._lent.remove(buffers)
            self._idle = buffers

    def free(self) -> None:
        self._idle = None


SCRATCH = Scratch()
