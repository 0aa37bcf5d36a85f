"""One file for each dock. A dock arranges panels and forms, and is listed in `napari.yaml`."""
