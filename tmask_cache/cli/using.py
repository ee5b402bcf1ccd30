"""`predict`, `export`, `list` and `remove`."""

import typer

app = typer.Typer()
