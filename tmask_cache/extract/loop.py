"""Claim, decode, encode and write at the same time. The thread that feeds the device only encodes."""

import itertools
import math
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch

from tmask_cache.backbones.backbone import Backbone
from tmask_cache.cache.identity import Identity
from tmask_cache.cache.index import KeyLookup
from tmask_cache.cache.writer import Claim
from tmask_cache.cache.writers import Piece, Writers
from tmask_cache.extract.encoder import Encoder
from tmask_cache.extract.feed import Decoded, Feed, Sources
from tmask_cache.extract.pixel_cache import PixelEncoder
from tmask_cache.extract.windows import WindowInputs
from tmask_cache.system.prefetch import prefetched

_PIECES_AWAITING_WRITE = 2
_WRITING_THREADS = 4
_MOST_PIECES_CLAIMED_AT_ONCE = 8
# Each claim holds a file open, and a process may be allowed only 256.
_MOST_CLAIMS_AHEAD = 80

Rows = Callable[[], list[dict[str, np.ndarray]]]


@dataclass
class Work:
    frames_encoded: int = 0
    """A frame counts once, however many caches it went to."""
    failures: dict[int, str] = field(default_factory=dict)
    """The cause, by video id."""


def make_encoders(
    identities: Iterable[tuple[str, Identity]], device: torch.device, loaded: Mapping[str, Backbone]
) -> list[Encoder | PixelEncoder]:
    """One for each name that loads a backbone. Those that are not `loaded` are loaded now."""
    groups: dict[str, list[Identity]] = {}
    for backbone, identity in identities:
        groups.setdefault(backbone, []).append(identity)

    def make(name: str, layers: list[Identity]) -> Encoder | PixelEncoder:
        if layers[0].is_pixels:
            return PixelEncoder(layers[0], device)
        return Encoder(loaded[name], layers, device) if name in loaded else Encoder.matching(layers, device, name)

    return [make(*group) for group in groups.items()]


def encode_frames(
    caches: Sequence[Path],
    keys: np.ndarray,
    sources: Sources,
    encoders: Sequence[Encoder | PixelEncoder],
    advance: Callable[[int], None],
    *,
    wanted: np.ndarray | None = None,
    windows: np.ndarray | None = None,
    pixel_caches: Sequence[Path] = (),
    memory_gb: float | None = None,
    record: Callable[[int], None] = lambda frames: None,
) -> Work:
    """Return once every key is in its caches or its video has failed. Any number of processes may run this at once.

    `wanted` [caches, keys] says which cache is to hold which key; by default each holds all. `record` is given the
    count of encoded frames, off the device's thread, before the latest of them are written. For video backbones, the
    keys and counts are of time steps, and `windows` is their plan's.
    """
    sources = {video: sources[video] for video in np.unique(keys[:, 0]).tolist()}
    feed = Feed(sources, [encoder.identity.encoding for encoder in encoders], encoders[0].device, pixel_caches)
    inputs = None if windows is None else WindowInputs(keys, windows)
    writes: deque[list[Future[None]]] = deque()
    work, shown = Work(), 0

    def catch_up(most_waiting: int) -> None:
        nonlocal shown
        while len(writes) > most_waiting:
            for write in writes.popleft():
                write.result()
        done = min(len(keys), work.frames_encoded + writers.done_by_others)
        advance(done - shown)
        shown = done

    with (
        closing(Writers(caches, keys, wanted, inputs.steps if inputs else 1)) as writers,
        ThreadPoolExecutor(1) as recording,
        ThreadPoolExecutor(_WRITING_THREADS) as writing,
    ):
        frames = writers.piece_frames * encoders[0].identity.tubelet
        ahead = min(feed.pieces_ahead(frames, memory_gb), math.ceil(_MOST_CLAIMS_AHEAD / len(caches)))
        while True:
            with closing(_decoded_claims(writers, feed, ahead, inputs)) as pieces:
                for piece, decoded in pieces:
                    for video, cause in decoded.failures.items():
                        work.failures.setdefault(video, cause)
                        writers.give_up(video)
                    catch_up(_PIECES_AWAITING_WRITE - 1)
                    work.frames_encoded += len(decoded.keys)
                    recorded = recording.submit(record, work.frames_encoded)
                    encoded = _encode(piece, decoded, encoders)
                    writes.append([writing.submit(_commit, recorded, *shard) for shard in encoded])
            # Finish writing before waiting: the others may be waiting for us.
            catch_up(0)
            if not writers.wait_for_others():
                return work


def _decoded_claims(
    writers: Writers, feed: Feed, ahead: int, inputs: WindowInputs | None
) -> Generator[tuple[Piece, Decoded], None, None]:
    """Until nothing is left to claim just now. Claiming waits for the disk, so it has a thread of its own."""
    # Once this has given nothing it claims no more, so no claim is left behind in the thread.
    batches = iter(lambda: writers.claim(min(_MOST_PIECES_CLAIMED_AT_ONCE, math.ceil(ahead / 2))), [])
    claimed: deque[Piece] = deque()

    def keys() -> Iterator[np.ndarray]:
        for _, batch in itertools.takewhile(lambda pair: pair[1], claiming):
            claimed.extend(batch)
            yield from (inputs.to_decode(piece.keys) if inputs else piece.keys for piece in batch)

    with (
        closing(prefetched(lambda _: next(batches, []), itertools.count(), threads=1)) as claiming,
        closing(feed.ahead(keys(), ahead)) as pieces,
    ):
        for decoded in pieces:
            piece = claimed.popleft()
            yield piece, inputs.assemble(piece.keys, decoded) if inputs else decoded


def _encode(
    piece: Piece, decoded: Decoded, encoders: Sequence[Encoder | PixelEncoder]
) -> Iterator[tuple[Claim, np.ndarray, Rows, int]]:
    """One pass through each backbone, over the frames that any of its caches claimed."""
    for encoder, pixels in zip(encoders, decoded.squares, strict=True):
        layers = {identity.fingerprint: layer for layer, identity in enumerate(encoder.identities)}
        claims = [claim for claim in piece.claims if claim.layout.identity.fingerprint in layers]
        if not claims:
            continue
        chosen = KeyLookup(np.concatenate([claim.keys for claim in claims])).find(decoded.keys) >= 0
        if not chosen.all():
            # A window's rows are chosen together.
            pixels = pixels[torch.from_numpy(chosen.reshape(len(pixels), -1).all(1))]
        rows = encoder.start_all(pixels)
        for claim in claims:
            yield claim, decoded.keys[chosen], rows, layers[claim.layout.identity.fingerprint]


def _commit(recorded: Future[None], claim: Claim, keys: np.ndarray, rows: Rows, layer: int) -> None:
    recorded.result()
    claimed = KeyLookup(claim.keys).find(keys) >= 0
    chosen = slice(None) if claimed.all() else claimed
    claim.commit(keys[chosen], {name: array[chosen] for name, array in rows()[layer].items()})
