"""`export`."""

from typing import TYPE_CHECKING, Annotated

import typer

import tmask_cache
from tmask_cache.cli.command import Outcome, Overwrite, command
from tmask_cache.cli.using import RunName, file_size
from tmask_cache.predict.settings import PredictSettings
from tmask_cache.settings import CacheChoice, Compute, Task

if TYPE_CHECKING:
    from tmask_cache.export.result import Exported

app = typer.Typer(help="Write tokens, features, results or a model for other tools.", no_args_is_help=True)

Hdf5 = Annotated[str, typer.Option(metavar="FILE.h5", help="The file to write.")]


def _exported(done: "Exported", unit: str, of: str = "") -> Outcome:
    return Outcome(done, lambda: print(f"Wrote {of}{done.rows:,} {unit}, {file_size(done.bytes)}, to {done.file}"))


def _frame_export(name: str, description: str) -> None:
    def frames(
        out: Hdf5,
        choice: CacheChoice,
        task: Task,
        workspace: str | None,
        video: Annotated[list[str] | None, typer.Option(help="Only this video; repeatable.")] = None,
        view: Annotated[list[str] | None, typer.Option(help="Only the clips of this view; repeatable.")] = None,
        part: Annotated[list[str] | None, typer.Option(metavar="train|val|test", help="Only these clips.")] = None,
        dtype: Annotated[str, typer.Option(metavar="float32|float16", help="Type of the values.")] = "float32",
        overwrite: Overwrite = False,
    ) -> Outcome:
        done = tmask_cache.export_tokens(
            out,
            choice,
            workspace,
            pooled=name == "pooled",
            dtype=dtype,
            videos=video or (),
            views=view or (),
            parts=part or (),
            task=task,
            overwrite=overwrite,
        )
        return _exported(done, "frames")

    frames.__doc__ = description
    command(app, name)(frames)


_frame_export("tokens", "Each cached frame's patch tokens, to HDF5.")
_frame_export("pooled", "Each cached frame's CLS token and mean patch token, to HDF5.")


@command(app, "embeddings")
def embeddings(
    run: RunName,
    out: Hdf5,
    compute: Compute,
    workspace: str | None,
    cache: Annotated[str | None, typer.Option(help="The run's cache, if it is outside the workspace.")] = None,
    exclude_missing: Annotated[bool, typer.Option("--exclude-missing", help="Leave out uncached clips.")] = False,
    overwrite: Overwrite = False,
) -> Outcome:
    """A run's embedding of each training, validation and test clip, to HDF5."""
    done = tmask_cache.export_embeddings(
        run, out, workspace, compute, cache=cache, exclude_missing=exclude_missing, overwrite=overwrite
    )
    return _exported(done, "clips")


@command(app, "features")
def features(
    out: Annotated[str, typer.Option(metavar="FOLDER", help="For the arrays and their annotations.")],
    choice: CacheChoice,
    task: Task,
    workspace: str | None,
    fps: Annotated[float | None, typer.Option(help="Features a second. Default: the cache's --fps.")] = None,
    view: Annotated[list[str] | None, typer.Option(help="Only the videos of this view; repeatable.")] = None,
    device: Annotated[str, typer.Option(help=Compute.model_fields["device"].description)] = Compute().device,
    exclude_missing: Annotated[bool, typer.Option("--exclude-missing", help="Leave out uncached videos.")] = False,
    overwrite: Overwrite = False,
) -> Outcome:
    """An array for each whole video, as ActionFormer and OpenTAD read them."""
    done = tmask_cache.export_features(
        out,
        choice,
        workspace,
        fps=fps,
        views=view or (),
        task=task,
        device=device,
        exclude_missing=exclude_missing,
        overwrite=overwrite,
    )
    return _exported(done, f"videos with {done.dim:,} values a feature")


@command(app, "model")
def model(
    run: RunName,
    out: Annotated[str, typer.Option(metavar="FILE.safetensors", help="The file to write.")],
    workspace: str | None,
    overwrite: Overwrite = False,
) -> Outcome:
    """A run as one file, with which `predict` needs no workspace."""
    return _exported(tmask_cache.export_model(run, out, workspace, overwrite=overwrite), "classes", "a model of ")


@command(app, "onnx")
def onnx(
    run: RunName,
    out: Annotated[str, typer.Option(metavar="FILE.onnx", help="The file to write.")],
    workspace: str | None,
    backbone: Annotated[str | None, typer.Option(help=PredictSettings.model_fields["backbone"].description)] = None,
    trust_code: Annotated[
        bool, typer.Option("--trust-code", help=PredictSettings.model_fields["trust_code"].description)
    ] = False,
    overwrite: Overwrite = False,
) -> Outcome:
    """A run's or model file's backbone, mask and probe, as one ONNX graph."""
    done = tmask_cache.export_onnx(run, out, workspace, backbone=backbone, trust_code=trust_code, overwrite=overwrite)
    return _exported(done, "classes", "a graph of ")


@command(app, "predictions")
def predictions(
    run: RunName,
    out: Annotated[str, typer.Option(metavar="FILE.parquet", help="The file to write.")],
    workspace: str | None,
    overwrite: Overwrite = False,
) -> Outcome:
    """A run's prediction for each validation and test clip, to Parquet."""
    return _exported(tmask_cache.export_predictions(run, out, workspace, overwrite=overwrite), "clips")
