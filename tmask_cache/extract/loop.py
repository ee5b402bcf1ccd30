"""Decode, encode and write at the same time, a shard at a time."""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from tmask_cache.cache.writer import Claim, Writer
from tmask_cache.extract.encoder import Encoder
from tmask_cache.extract.feed import Decoded, Feed, Sources
from tmask_cache.system.resources import cores

_SHARDS_AWAITING_WRITE = 2
_MOST_DECODERS = 32


@dataclass
class Work:
    frames_encoded: int = 0
    failures: dict[int, str] = field(default_factory=dict)
    """The cause, by video id."""


def encode_frames(
    cache: Path, keys: np.ndarray, sources: Sources, encoder: Encoder, advance: Callable[[int], None]
) -> Work:
    """Return once every key is in the cache or its video has failed. Any number of processes may run this at once."""
    # A CPU backbone needs the cores far more than decoding does; a GPU waits for decoding.
    decoders = min(_MOST_DECODERS, max(1, cores() // 8) if encoder.device.type == "cpu" else cores())
    writer = Writer(cache, keys)
    feed = Feed(sources, encoder.identity.encoding, encoder.device)
    decoding, writing = ThreadPoolExecutor(decoders), ThreadPoolExecutor(_SHARDS_AWAITING_WRITE)
    decodes: deque[tuple[Claim, Future[Decoded]]] = deque()
    writes: deque[Future[None]] = deque()
    work, shown = Work(), 0
    try:
        while True:
            while len(decodes) <= decoders and (claim := writer.claim()):
                decodes.append((claim, decoding.submit(feed.decode, claim.keys)))
            # With nothing in hand, finish writing before waiting: the others may be waiting for us.
            while len(writes) > (_SHARDS_AWAITING_WRITE - 1 if decodes else 0):
                writes.popleft().result()
            advance(work.frames_encoded + writer.done_by_others - shown)
            shown = work.frames_encoded + writer.done_by_others
            if not decodes:
                if writer.wait_for_others():
                    continue
                return work
            claim, future = decodes.popleft()
            decoded = future.result()
            for video, cause in decoded.failures.items():
                work.failures.setdefault(video, cause)
                writer.give_up(video)
            writes.append(writing.submit(_commit, claim, decoded.keys, encoder.start(decoded.pixels)))
            work.frames_encoded += len(decoded.keys)
    finally:
        feed.stopping.set()
        decoding.shutdown(cancel_futures=True)
        writing.shutdown()
        feed.close()
        writer.close()


def _commit(claim: Claim, keys: np.ndarray, rows: Callable[[], dict[str, np.ndarray]]) -> None:
    claim.commit(keys, rows())
