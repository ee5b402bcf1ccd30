"""Workspaces whose runs are made up, so that the right figures are known."""

import itertools
from dataclasses import asdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tmask_cache.cache.identity import Identity, layer_name
from tmask_cache.data.selection import CLIP_COLUMNS
from tmask_cache.manifest.clips import SCHEMA, Manifest
from tmask_cache.manifest.fingerprint import view_digests
from tmask_cache.manifest.store import load_manifest, save_manifest
from tmask_cache.report.render.document import Number, Table
from tmask_cache.report.study import read_records
from tmask_cache.runs.identity import RunIdentity
from tmask_cache.runs.metrics import Scores
from tmask_cache.runs.predictions import summarise, vector_column
from tmask_cache.runs.record import Run
from tmask_cache.settings import ProbeSettings
from tmask_cache.system.files import digest
from tmask_cache.transdarc.record import CALIBRATION, Calibration, write_embedding_sample
from tmask_cache.transdarc.settings import CalibrationSettings
from tmask_cache.workspace import Workspace

HOSTILE = ["<b>bold</b>", "50% & #1", "_under_score", "$x^$ {\\}", "=1+1", "[Größe] 喝水", "*a--b~|`", '"q", -1']
ENCODING = {"weights": "w", "architecture": "a", "image_size": 224, "fit": "crop", "mean": [], "std": [], "blocks": 12}
ENCODING |= {"preprocessing": 1, "precision": "float32", "storage": "uint8", "patches": 4, "dim": 8}


class Made:
    """Class k has 1 + k training clips. Each test and validation subject shows each class once to each view."""

    def __init__(self, root, classes="abcd", views=("front", "side", "top"), subjects=3, splits=1, **about):
        self.workspace, self.classes, self.views = Workspace(root), sorted(classes), list(views)
        self.task, rows = about.get("default_task", "default"), []
        for split, view in itertools.product(range(splits), views):
            people = [(f"s{split}-{n}", "test", classes) for n in range(subjects)]
            people += [("v", "val", classes)]
            people += [("t", "train", [name for k, name in enumerate(classes) for _ in range(1 + k)])]
            for subject, part, labels in people:
                for n, label in enumerate(labels):
                    clip = {"video": f"{view}/{subject}.mp4", "start_frame": 10 * n, "end_frame": 10 * n + 10}
                    rows.append(
                        {
                            **clip,
                            "label": label,
                            "view": view,
                            "subject": subject,
                            "part": part,
                            "split": split,
                            "task": self.task,
                        }
                    )
        self.about = {"kind": "csv", "root": root, **about}
        self.store(rows)

    def store(self, rows):
        self.rows = rows
        save_manifest(self.workspace, Manifest(pa.Table.from_pylist(rows, SCHEMA), **self.about), replace=True)
        self.manifest = load_manifest(self.workspace)

    def run(self, right=lambda clip: True, *, validation=50, views=None, keep=None, record=None, dim=8, **settings):
        """`right(clip)` says whether a clip is predicted correctly. Otherwise the next class is.

        `validation` is the recorded balanced accuracy, or "scored" for what `right` gives.
        """
        calibration = settings.pop("calibration", None)
        cache = {"backbone": settings.get("backbone", "dinov2-base"), "layer": layer_name(settings.get("layer"), 12)}
        cache = Identity(**ENCODING | cache | settings.pop("encoding", {}))
        mask = settings.setdefault("mask", "none")
        base = {"task": self.task, "split": 0, "train_view": self.views[:1], "lr": 1e-3, "backbone": "dinov2-base"}
        base |= {"delta": 0.1} if mask in ("tmask", "random") and "tau" not in settings else {}
        settings = ProbeSettings(**base | settings).model_dump(mode="json")
        tau = settings["tau"] if settings["delta"] is None else 0.1 + settings["delta"]
        share = 0.0 if mask == "none" else tau or 0.25
        table = self.manifest.select(self.task, settings["split"], views or (), ["test"])
        held_out = self.manifest.select(self.task, settings["split"], settings["train_view"], ["val"])
        table = pa.concat_tables([held_out, table]).select(CLIP_COLUMNS)
        settings = calibration.applied_to(RunIdentity(**settings)).recorded() if calibration else settings
        table = table.filter([keep(clip) for clip in table.to_pylist()]) if keep else table
        clips = table.to_pylist()
        labels = np.array([self.classes.index(clip["label"]) for clip in clips])
        predicted = (labels + [not right(clip) for clip in clips]) % len(self.classes)
        embeddings = np.random.default_rng(0).normal(size=(len(clips), dim))
        embeddings[:, 0] += [3 * self.views.index(clip["view"]) for clip in clips]
        short = labels == 0
        added = {
            "short": pa.array(short),
            "masked_share": pa.array(np.where(short, 2, 1) * share),
            "logits": vector_column(np.eye(len(self.classes))[predicted]),
            "embedding": vector_column(embeddings),
        }
        table = pa.table(dict(zip(table.column_names, table.columns, strict=True)) | added)
        training = self.manifest.select(self.task, settings["split"], self.views[:1], ["train"])["label"].to_pylist()
        validated, results = (
            summarise(table.filter(pc.field("part") == part), self.classes, settings["train_view"], {})
            for part in ("val", "test")
        )
        if validation == "scored":
            validation = Scores(**validated.trained_view.model_dump(exclude={"views"}))
        elif validation:
            validation = Scores(balanced=validation, top1=0, top5=0, clips=1000)
        run = Run(
            **{
                "folder": self.workspace.runs / f"{mask}-{digest([settings, cache.fingerprint, record])}",
                "settings": settings,
                "classes": self.classes,
                "class_counts": [training.count(name) for name in self.classes],
                "manifest": view_digests(self.manifest.select(self.task, settings["split"])),
                "cache_fingerprint": cache.fingerprint,
                "cache_identity": asdict(cache),
                "tau": tau,
                "parameters": 1234,
                "validation": validation,
                "test": results,
                **(record or {}),
            }
        )
        return run.save(table, np.full((len(results.views), 4), share, np.float32) if share else None)

    def calibrate(self, base, right=lambda clip: True, *, validation="scored", **settings):
        """Its sample has ten clips and ten generated rows of each class, with the classes far apart."""
        calibration = CalibrationSettings(**{"augment": 1} | settings)
        options = {"validation": validation, "views": list(base.test.views), "record": {"kind": "calibrated"}}
        run = self.run(right, calibration=calibration, **options, **base.settings)
        labels = np.tile(np.arange(len(self.classes)), 20)
        rows = (
            np.random.default_rng(0).normal(size=(len(labels), len(self.classes)))
            + 30 * np.eye(labels.max() + 1)[labels]
        )
        real = len(labels) // 2
        write_embedding_sample(run.folder, rows, labels, real, real, 0)
        Calibration(
            base_run=base.name,
            base_seed=0,
            base_digest="",
            eta=2,
            common=self.classes[1:],
            rare=self.classes[:1],
            real_samples=real,
            generated_samples=real,
        ).write(run.folder / CALIBRATION)
        return run

    def blocks(self, section):
        (experiment,) = read_records(self.workspace).experiments
        return list(section(experiment))

    def text(self, section):
        return " ".join(block for block in self.blocks(section) if isinstance(block, str))

    def table(self, section, name):
        (table,) = [block for block in self.blocks(section) if isinstance(block, Table) and block.name == name]
        return by_heading(table)


def by_heading(table):
    """Its rows, with numbers as floats."""
    headings = [": ".join(filter(None, heading)) for heading in table.headings]
    return [
        {h: round(cell.value, 6) if isinstance(cell, Number) else cell for h, cell in zip(headings, row, strict=True)}
        for row in table.rows
    ]


def column(rows, heading):
    return [row[heading] for row in rows]
