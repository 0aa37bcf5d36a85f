"""Read and write images and recipes. `images` is the entry, and each format has a module.

To add a format, write a module whose `open_series(path)` returns a `series.Series` for each image
in the file, and list its suffix in `images.READERS`. `deltavision` is a short example.
"""
