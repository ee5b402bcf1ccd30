"""`demo`: the whole pipeline, with a real backbone, on the synthetic cabin."""

from tmask_cache.commands.paper import Study, run_paper
from tmask_cache.commands.paper_settings import StudySettings
from tmask_cache.demo.cabin import render_cabin
from tmask_cache.errors import UserError
from tmask_cache.manifest.importing import import_driveact
from tmask_cache.manifest.store import load_manifest
from tmask_cache.settings import Compute
from tmask_cache.system.files import PathLike
from tmask_cache.system.progress import log
from tmask_cache.workspace import Workspace

WORKSPACE = "demo-workspace"
# Eight frames at this rate span nearly all of a three-second clip, which the two seat-belt actions need.
SETTINGS = StudySettings(
    backbone=("dinov2-small",),
    pipeline=("probes", "masking"),
    image_size=112,
    sampling="window",
    frames=8,
    fps=3,
    epochs=15,
    batch_size=8,
    train_queries=32,
)


def run_demo(
    workspace: PathLike | None = None,
    compute: Compute | None = None,
    *,
    settings: StudySettings = SETTINGS,
    drivers: int = 10,
) -> Study:
    """Render the cabin into the workspace, and run a small study on it. TMASK_WORKSPACE is not used."""
    workspace = Workspace(workspace or WORKSPACE)
    cabin = workspace.root / "synthetic-cabin"
    if workspace.manifest.exists() and load_manifest(workspace).root.resolve() != cabin.resolve():
        raise UserError(f"The workspace {workspace.root} holds another dataset. Give the demo its own --workspace.")
    log.info(
        f"A small study on a synthetic cabin, in {workspace.root}. To be quick it uses {settings.frames} frames of "
        f"{settings.image_size} px, {settings.epochs} epochs and {settings.train_queries} sampled queries."
    )
    render_cabin(cabin, drivers=drivers)
    import_driveact(cabin, workspace, replace=True)
    return run_paper(settings, workspace, compute)
