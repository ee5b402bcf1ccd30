"""`predict`, and what `evaluate --untrimmed` prints."""

import dataclasses
import json
import os
import sys
from collections import Counter
from typing import TYPE_CHECKING, Annotated

import typer

import tmask_cache
from tmask_cache.cli import show
from tmask_cache.cli.command import Outcome, Overwrite, command
from tmask_cache.cli.using import RunName
from tmask_cache.errors import UserError
from tmask_cache.parallel.cluster import Cluster
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.system.files import user_path

if TYPE_CHECKING:
    from tmask_cache.predict.job import Predicted
    from tmask_cache.predict.many import PredictedVideos
    from tmask_cache.runs.untrimmed import Untrimmed

app = typer.Typer()

_MOST_SEGMENTS_SHOWN = 40


@command(app, "predict")
def predict(
    run: RunName,
    videos: Annotated[
        list[str], typer.Argument(help="Video files, folders of videos or of images, or - for standard input.")
    ],
    settings: PredictSettings,
    compute: Cluster,
    workspace: str | None,
    out: Annotated[
        str | None, typer.Option(metavar="FILE|FOLDER", help="The segments. Default: ./VIDEO-segments.csv.")
    ] = None,
    format: Annotated[
        str | None, typer.Option(metavar="csv|json|elan|label-studio|webvtt", help="Default: by the ending of --out.")
    ] = None,
    overlay: Annotated[
        str | None, typer.Option(metavar="FILE.mp4", help="Also draw the labels and masks on the video.")
    ] = None,
    overwrite: Overwrite = False,
) -> Outcome:
    """Label new videos, or a live stream, with a trained run or a model file."""
    from tmask_cache.predict.listing import videos_in

    if "-" in videos:
        if len(videos) > 1 or out or format or overlay or compute.slurm or len(compute.devices) > 1:
            raise UserError("A stream comes alone, runs on one device here, and is printed. Redirect that to keep it.")
        _print_stream(run, settings, workspace, compute.asked_devices[0])
    first = user_path(videos[0])
    if len(videos) > 1 or videos_in(first) != [first] or compute.slurm:
        if overlay:
            raise UserError("--overlay draws one video, on this machine. Give one video, or drop it.")
        how = {"out": out or ".", "format": format, "overwrite": overwrite}
        return _many(tmask_cache.predict_videos(run, videos, settings, workspace, compute, **how))  # type: ignore[arg-type]
    device = compute.devices[0].replace("all", "auto") if compute.devices else compute.device
    return _one(
        tmask_cache.predict_video(
            run,
            first,
            settings,
            workspace,
            out=out or ".",
            format=format,
            overlay=overlay,
            device=device,
            overwrite=overwrite,
        )
    )


def _print_stream(run: str, settings: PredictSettings, workspace: str | None, device: str) -> None:
    if sys.stdin.isatty():
        raise UserError("- reads a video from a pipe, as in `ffmpeg -i IN -f mpegts - | tmask-cache predict RUN -`.")
    try:
        for window in tmask_cache.predict_stream(run, sys.stdin.buffer, settings, workspace, device=device):
            print(json.dumps(dataclasses.asdict(window)), flush=True)
    except BrokenPipeError:  # The reader has had enough, as `head` does. Python would flush again on leaving.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    raise typer.Exit


def _one(found: "Predicted") -> Outcome:
    def text() -> None:
        shown = found.segments[:_MOST_SEGMENTS_SHOWN]
        rows = ([one.label, f"{one.start:.2f}", f"{one.end:.2f}", f"{one.confidence:.1%}"] for one in shown)
        show.table(["label", "start (s)", "end (s)", "confidence"], rows)
        if len(shown) < len(found.segments):
            print(f"These are the first {len(shown)} of {len(found.segments):,} segments.")
        files = {"Segments": found.out, "Probabilities": found.probabilities_file, "Timeline": found.timeline}
        for name, path in (files | {"Overlay": found.overlay}).items():
            if path:
                print(f"{name}: {path}")

    keys = ("segments", "whole", "frames_encoded", "out", "timeline", "overlay")
    return Outcome({key: getattr(found, key) for key in keys}, text)


def _many(found: "PredictedVideos") -> Outcome:
    def text() -> None:
        counts = Counter(one.status for one in found.videos)
        print(
            f"Labelled {counts['labelled']:,} of {len(found.videos):,} videos into {found.out}. "
            f"{counts['skipped']:,} were finished before, and {counts['failed']:,} failed{':' if found.failed else '.'}"
        )
        for one in found.videos:
            if one.error:
                print(f"  {one.error}" if str(one.video) in one.error else f"  {one.video}: {one.error}")

    return Outcome(found, text, failed=bool(found.failed))


def untrimmed_outcome(part: str, found: "Untrimmed") -> Outcome:
    def text() -> None:
        from tmask_cache.runs.segment_metrics import HEADINGS

        rows = (
            [view, scores.videos, scores.frames, *(f"{getattr(scores, name):.2f}" for name in HEADINGS)]
            for view, scores in found.views.items()
        )
        show.table(["view", "videos", "frames", *HEADINGS.values()], rows)
        if unscored := sum(scores.unscored_frames for scores in found.views.values()):
            print(f"{unscored:,} more frames lie in no {part} clip, and are not scored.")

    return Outcome({"part": part, "untrimmed": found.views}, text)
