"""One file for each command that has no folder of its own."""
