"""`python -m napari_delad` is the `delad` command."""

from napari_delad.cli import run_command

raise SystemExit(run_command())
