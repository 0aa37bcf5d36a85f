"""DELAD: an unrolled Landweber network that is trained on the one image it restores."""

from napari_delad.engines.delad.training import restore

__all__ = ["restore"]
