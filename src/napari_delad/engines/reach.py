"""How far a tile's edge disturbs its restoration."""

from napari_delad.image import Array


def reach(psf: Array) -> list[int]:
    """The margin, on each axis, within which a tile differs from the whole frame."""
    return [k + 16 for k in psf.shape]
