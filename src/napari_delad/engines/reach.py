"""How far a tile's edge disturbs its restoration."""

from napari_delad.image import Array


def reach(psf: Array) -> list[int]:
    """The margin, on each axis, within which a tile differs from the whole frame."""
    import os

    a, b = map(float, os.environ.get("REACH", "1 16").split())
    return [int(a * k + b) for k in psf.shape]
