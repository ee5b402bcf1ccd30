"""The written files, with long and awkward names."""

import base64
import csv
import html
import io
import json
import re
import subprocess
from xml.etree import ElementTree

import pytest
from hypothesis import given
from hypothesis import strategies as st

import tmask_cache as tc
from tests.programs import program
from tests.report.made import HOSTILE, Made
from tmask_cache.manifest.poses import Pose
from tmask_cache.report.render.document import Chapter, Number, Section, Table
from tmask_cache.report.render.page import write_report
from tmask_cache.report.render.tables import as_csv, as_latex, latex_text

CLASSES = HOSTILE + [f"looking_or_moving_around_in_the_cabin (e.g. searching) {n}" for n in range(34 - len(HOSTILE))]
VIEWS = ["<b>$front$", "_side 50%", "=1+1"]
MEASURE = """<script>onload = () => {
  document.querySelectorAll("details").forEach(table => table.open = true);
  const page = document.documentElement, all = selector => [...document.querySelectorAll(selector)];
  document.body.textContent = JSON.stringify({
    overflow: page.scrollWidth - page.clientWidth,
    images: all("img").map(image => image.naturalWidth),
    cells: all("td").map(cell => cell.innerText),
    injected: all("b").length,
    fetched: performance.getEntriesByType("resource").length,
    dangling: all("a[href^='#']").filter(link => !document.querySelector(link.hash)).length,
  });
}</script>"""


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    poses = {view: Pose((number, 0, 0), (1, 0, 0, 0)) for number, view in enumerate(VIEWS)}
    made = Made(tmp_path_factory.mktemp("names"), CLASSES, VIEWS, subjects=1, poses=poses)
    for mask in ("none", "tmask"):
        run = made.run(mask=mask, backbone="hf:<b>_%$")
    made.run(lambda clip: False, backbone="hf:<b>_%$", layer=6)
    for settings in ({}, {"head": "plain"}, {"augment": 0}):
        made.calibrate(run, **settings)
    return tc.build_report(made.workspace)


def files(report, suffix):
    return [file for file in report.files if file.suffix == suffix]


def test_every_table_and_figure_has_its_files_and_the_page_refers_to_nothing_else(report):
    page = report.page.read_text(encoding="utf-8")
    linked = {link for link in re.findall(r'(?:href|src)="([^"]*)"', page) if not link.startswith(("#", "data:"))}
    assert {report.page.parent / link for link in linked} == set(report.files[1:])
    assert len(files(report, ".csv")) == len(files(report, ".tex")) == page.count("<table>")
    assert [file.read_bytes()[:4] for file in files(report, ".pdf")] == [b"%PDF"] * page.count("<img")


def test_names_stay_text_in_the_figures(report):
    pattern = r'id="figure-([\w-]+)".*?base64,([^"]*)'
    figures = dict(re.findall(pattern, report.page.read_text(encoding="utf-8"), re.DOTALL))
    for figure, names in (("tsne-by-class-1", HOSTILE), ("tsne-by-view-1", VIEWS), ("accuracy-by-distance", VIEWS)):
        assert set(names) <= set(ElementTree.fromstring(base64.b64decode(figures[figure])).itertext())


def test_names_stay_text_in_csv(report):
    with (report.page.parent / "tables/recall-cross-view.csv").open(encoding="utf-8", newline="") as file:
        names = {row["Class"] for row in csv.DictReader(file)}
    assert names == {*CLASSES, "'=1+1"} - {"=1+1"}


def test_csv_has_plain_numbers_and_a_column_for_the_spread():
    table = Table("t", "", "", ["a", ("b", "c")], [["-x", Number(-1.23456, 0.5)], ["y", None]])
    assert list(csv.reader(io.StringIO(as_csv(table)))) == [
        ["a", "b: c", "b: c (SD)"],
        ["'-x", "-1.23456", "0.5"],
        ["y", "", ""],
    ]


@given(st.text() | st.text("\\{}%$^ \n&#_~-é喝"))
def test_no_text_can_bring_a_command_or_a_special_sign_into_latex(text):
    commands = r"\\(text[a-z]+|ss|ae|AE|[oOlL]|ifdefined\\Umathcode|else|fi)\{\}"
    ours = commands + r"|\\[&%$#_{}]|\\.\{[a-zA-Z]\}|\{[][*]?\}|\$\\pm\$"
    assert not re.search(r"[\\{}%$^&#_~\n]|--", re.sub(ours, " ", latex_text(text)))


def test_the_latex_compiles(report, tmp_path):
    long = as_latex(Table("", "", "", "ab", [[f"group {n // 3}", f"row {n};"] for n in range(100)]), "long")
    assert re.findall(r"row (\d+);", long) == list(map(str, range(100)))
    tables = "\\clearpage\n".join([long, *(file.read_text(encoding="utf-8") for file in files(report, ".tex"))])
    source = (
        f"\\documentclass{{article}}\\usepackage{{booktabs,graphicx}}\\begin{{document}}\n{tables}\\end{{document}}"
    )
    (tmp_path / "all.tex").write_text(source, encoding="utf-8")
    command = [program("pdflatex"), "-halt-on-error", "-interaction=nonstopmode", "all.tex"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, errors="replace", timeout=120)
    assert done.returncode == 0, done.stdout[-2000:]
    assert "Overfull" not in done.stdout and "Float too large" not in done.stdout


@pytest.mark.parametrize("width", [1400, 390])
def test_in_a_browser_the_page_fits_shows_its_figures_and_keeps_names_as_text(report, tmp_path, width):
    browser = program("chromium", "chromium-headless-shell", "chromium-browser", "google-chrome")
    page = report.page.read_text(encoding="utf-8")
    # A window cannot be as narrow as a phone, but a frame can. The page is alone in its folder.
    inner = page + MEASURE.replace("document.body.textContent", "parent.document.body.textContent")
    framed = f'<meta charset="utf-8"><iframe width="{width}" height="800" srcdoc="{html.escape(inner)}"></iframe>'
    (tmp_path / "page.html").write_text(framed, encoding="utf-8")
    options = [
        "--headless",
        "--no-sandbox",
        "--disable-gpu",
        "--disable-dev-shm-usage",
        "--disable-background-networking",
    ]
    command = [browser, *options, f"--user-data-dir={tmp_path}/user", "--dump-dom", (tmp_path / "page.html").as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=120, check=True).stdout
    seen = json.loads(html.unescape(re.search(r"<body>(.*)</body>", dom, re.DOTALL)[1]))
    assert (seen["overflow"], seen["injected"], seen["fetched"], seen["dangling"]) == (0, 0, 0, 0)
    assert len(seen["images"]) == len(files(report, ".pdf")) and all(seen["images"])
    assert {*CLASSES, *VIEWS} <= set(seen["cells"])


def test_a_command_is_set_as_code_and_a_name_beside_it_stays_text(tmp_path):
    page, *_ = write_report(tmp_path, "", [], [Chapter("", "", [Section("", ["`<a>`: `tmask-cache '`<b>'`."])])])
    assert "<p>`&lt;a&gt;`: <code>tmask-cache &#39;`&lt;b&gt;&#39;</code>.</p>" in page.read_text(encoding="utf-8")
