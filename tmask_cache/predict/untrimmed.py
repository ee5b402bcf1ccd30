"""`evaluate --untrimmed`: label the whole videos that hold a part's clips, and score that against the manifest."""

import itertools
from collections import defaultdict
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.videos import Video
from tmask_cache.data.clips import CachedClips
from tmask_cache.errors import UserError
from tmask_cache.extract.sources import identify
from tmask_cache.manifest.clips import UNKNOWN, distinct
from tmask_cache.manifest.sampling import sample_clips
from tmask_cache.predict.labeller import Labeller
from tmask_cache.predict.opening import open_to_label
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.runs.current import Present
from tmask_cache.runs.record import load_run, run_workspace
from tmask_cache.runs.segment_metrics import Compared, Span, merged, score_segments
from tmask_cache.runs.untrimmed import UNTRIMMED, Untrimmed, read_untrimmed, run_state
from tmask_cache.settings import PARTS, Compute
from tmask_cache.system.files import PathLike
from tmask_cache.system.hardware import choose_device
from tmask_cache.system.progress import log
from tmask_cache.train.loading import require_model


def evaluate_untrimmed(
    run: PathLike,
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    settings: PredictSettings | None = None,
    views: Sequence[str] = (),
    part: str = "test",
    cache: str | None = None,
    exclude_missing: bool = False,
) -> Untrimmed:
    """Scores by view. Those of test videos under the default settings are kept with the run, for the report."""
    if part not in PARTS:
        raise UserError(f"There is no part {part!r}. Give one of: {', '.join(PARTS)}.")
    found, settings = load_run(run, workspace), settings or PredictSettings()
    require_model(found)
    present = Present(run_workspace(found, workspace))
    data = present.trained_on(found, cache, exclude_missing)
    present.require(found)
    opened = open_to_label(found, workspace, settings, data)
    clips = data.scored(part, views or found.identity.test_view).clips.table
    if not len(clips):
        raise UserError(f"There are no extracted {part} clips to score. `tmask-cache info` shows what is missing.")
    manifest, known = data.manifest, data.cache.videos
    videos = {n: identify(n, manifest.path(n), known[n], manifest.video_fps) for n in distinct(clips["video"])}
    labeller = Labeller(opened.predictor, choose_device((compute or Compute()).device), data.cache)
    compared = []
    for (name, view), truth in _annotated(data, videos, distinct(clips["view"]), part).items():
        segments = labeller.label(manifest.path(name), videos[name], settings).segments
        nameless = {UNKNOWN} - set(found.classes)
        spans = [
            Span(s.start_frame, s.end_frame, None if s.label in nameless else s.label, s.confidence) for s in segments
        ]
        compared.append(Compared(video=name, view=view, seconds=segments[-1].end, truth=truth, predicted=spans))

    def scored(videos: list[Compared]) -> Untrimmed:
        names = dict.fromkeys(video.view for video in videos)
        by_view = {n: score_segments([one for one in videos if one.view == n], manifest.background) for n in names}
        return Untrimmed(views=by_view, videos=videos, background=manifest.background, state=run_state(found))

    result = scored(compared)
    if part == "test" and not settings.model_dump(exclude={"backbone"}, exclude_defaults=True):
        earlier = [one for one in getattr(read_untrimmed(found), "videos", []) if one.view not in result.views]
        (scored([*earlier, *compared]) if earlier else result).write(found.folder / UNTRIMMED)
    return result


def _annotated(
    data: CachedClips, videos: dict[str, Video], views: Sequence[str], part: str
) -> dict[tuple[str, str], list[Span]]:
    """By video and view: the part's clips, and any background between them. All other frames go unscored."""
    rows = data.clips(views, [part])
    rows = rows.filter(pc.is_in(rows["video"], pa.array(list(videos))))
    spans, _ = sample_clips(rows, {name: video.microseconds for name, video in videos.items()}, data.sampling)
    columns = (rows[name].to_pylist() for name in ("video", "view", "label"))
    truths = defaultdict(list)
    for number, (name, view, label) in enumerate(zip(*columns, strict=True)):
        if number not in spans.faults:
            truths[name, view].append(Span(int(spans.starts[number]), int(spans.ends[number]), label))
    others = data.clips(parts=[name for name in PARTS if name != part])["video"]
    known = data.cache.videos
    # By content, since one file may go by two names.
    elsewhere = {known[name].content if name in known else name for name in distinct(others)}
    if mixed := {name for name, video in videos.items() if video.content in elsewhere}:
        log.info(f"{len(mixed):,} videos also hold clips of other parts. Only their {part} clips' frames are scored.")
    for (name, _), truth in truths.items():
        if data.manifest.background and name not in mixed:
            covered = merged([span._replace(label=None) for span in truth])
            truth += [Span(a.end, b.start, data.manifest.background) for a, b in itertools.pairwise(covered)]
    return {key: merged(truth) for key, truth in truths.items()}
