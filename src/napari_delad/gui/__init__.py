"""The napari docks. They hold forms, layers and workers; the mathematics lives elsewhere."""
