"""The public names, the examples in the docs, and shell completion."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

import tmask_cache as tc
from tmask_cache.cli.main import app

DOCS = Path(__file__).parents[1] / "docs"
PAGE = (DOCS / "python.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("name", tc.__all__)
def test_each_public_name_loads_and_is_documented(name):
    assert getattr(tc, name).__name__ == name and name in dir(tc)
    assert re.search(rf"`{name}\b", PAGE)


def test_an_unknown_name_is_an_attribute_error():
    assert not hasattr(tc, "open_cash")


def test_the_command_line_loads_no_numerical_library():
    code = "import sys, tmask_cache.cli.main; print({'numpy', 'torch', 'pyarrow', 'av'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(("page", "made_file"), [("python.md", "embeddings.h5"), ("extending.md", "my-vit")])
def test_the_examples_run_in_order(fresh_world, monkeypatch, page, made_file):
    monkeypatch.chdir(fresh_world.root)
    monkeypatch.syspath_prepend(fresh_world.root)
    script = ""
    for code in re.findall(
        r"^```(?:python|toml)\n(.*?)^```", (DOCS / page).read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL
    ):
        if named := re.match(r"# (\w+\.(py|toml))\n", code):
            Path(named[1]).write_text(code)
        else:
            script += code
    # The tiny backbone stands in for the download.
    script, made = script.replace('"dinov2-small"', repr(fresh_world.backbone)), {}
    exec(compile(script, page, "exec"), made)
    assert {run.test.trained_view.clips for run in made["swept"].runs} == {12} and Path(made_file).exists()


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pre", ["predict"]),
        ("export p", ["pooled", "predictions"]),
        ("predict --overl", ["--overlay"]),
        ("train-probe --mask r", ["random"]),
        ("predict st", ["step-1"]),
        ("remove ", ["dino-1", "step-1"]),
    ],
)
def test_completion_offers_commands_options_values_and_names(tmp_path, typed, offered):
    for folder in ("runs/step-1", "caches/dino-1"):
        (tmp_path / folder).mkdir(parents=True)
    words = {"COMP_WORDS": f"tmask-cache {typed}", "COMP_CWORD": str(len(typed.split(" ")))}
    env = {**os.environ, **words, "_TMASK_CACHE_COMPLETE": "complete_bash", "TMASK_WORKSPACE": str(tmp_path)}
    assert CliRunner().invoke(app, env=env, prog_name="tmask-cache").stdout.split() == offered
