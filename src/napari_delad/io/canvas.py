"""The earlier name of `OmeZarrWriter`, kept for the scripts that import it."""

from napari_delad.io.ome_zarr import OmeZarrWriter as Canvas  # noqa: F401
