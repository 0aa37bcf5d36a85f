"""DELAD: an unrolled Landweber network, from trained weights or as its paper has it."""

from napari_delad.engines.delad.schedules import restore

__all__ = ["restore"]
