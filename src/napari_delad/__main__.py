"""`python -m napari_delad` is the `delad` command."""

from napari_delad.cli import main

raise SystemExit(main())
