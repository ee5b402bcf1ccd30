"""Writing a report: one page that needs no other file, and each table and figure by itself."""

import base64
import re
from pathlib import Path

import jinja2

from tmask_cache.report.render.document import Chapter, Number, Plot, Table
from tmask_cache.report.render.folder import write_files
from tmask_cache.report.render.plots import saved
from tmask_cache.report.render.tables import as_csv, as_latex, grid_of, shown

PAGE = "report.html"
# Inside the shell's quotes, a backtick is part of a name.
_COMMAND = re.compile(r"""`(tmask-cache (?:'[^']*'|"'"|[^`'"])*)`""")


def write_report(
    folder: Path, title: str, notices: list[str], chapters: list[Chapter], overwrite: bool = False
) -> list[Path]:
    """Returns the files, the page first."""
    files: dict[str, bytes] = {}
    images = {}
    for chapter in chapters:
        for block in (block for section in chapter.sections for block in section.blocks):
            if isinstance(block, Table):
                name = chapter.prefix + block.name
                files[f"tables/{name}.csv"] = as_csv(block).encode()
                files[f"tables/{name}.tex"] = as_latex(block, name).encode()
            elif isinstance(block, Plot):
                name = chapter.prefix + block.name
                svg, files[f"figures/{name}.pdf"] = saved(block.figure)
                images[name] = base64.b64encode(svg).decode()
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("tmask_cache.report.render", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"grid_of": grid_of, "shown": shown, "around_commands": _COMMAND.split}
    environment.tests |= {"table": lambda x: isinstance(x, Table), "score": lambda x: isinstance(x, Number)}
    page = environment.get_template("page.html.j2").render(
        title=title, notices=notices, chapters=chapters, images=images
    )
    files = {PAGE: page.encode(), **files}
    write_files(folder, files, overwrite)
    return [folder / name for name in files]
