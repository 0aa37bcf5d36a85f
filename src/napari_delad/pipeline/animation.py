"""Save a run's iterates as an animation."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from napari_delad.image import Array
from napari_delad.io.files import written_whole

GIF_SIDE, GIF_FRAME_MS, GIF_HOLD_MS = 800, 150, 1200


def write_gif(frames: Sequence[Array], limits: Sequence[float], path: Path) -> None:
    """Write grey or colour planes as a looping GIF that rests on the first and the last."""
    low, high = limits
    pictures = []
    for frame in frames:
        plane = frame[..., :3] if frame.ndim == 3 else frame
        shades = np.nan_to_num((plane.astype(np.float32) - low) * (255 / (high - low)))
        picture = Image.fromarray(np.clip(shades + 0.5, 0, 255).astype(np.uint8))
        picture.thumbnail((GIF_SIDE, GIF_SIDE))
        pictures.append(picture)
    durations = [GIF_FRAME_MS] * len(pictures)
    durations[0] = durations[-1] = GIF_HOLD_MS
    with written_whole(path, overwrite=True) as scratch:
        pictures[0].save(
            scratch, "GIF", save_all=True, append_images=pictures[1:], duration=durations, loop=0
        )
