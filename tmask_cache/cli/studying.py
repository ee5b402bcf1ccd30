"""`report`, `paper` and `demo`."""

import typer

app = typer.Typer()
