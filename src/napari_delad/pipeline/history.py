"""Keep the iterates of a run within a memory budget, and save them as an animation."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from napari_delad.events import Result
from napari_delad.image import Array
from napari_delad.io.atomic import atomic_write

BUDGET_BYTES = 512 * 2**20
MOST_ENTRIES = 200


class Entry(NamedTuple):
    step: int
    result: Result

    @property
    def nbytes(self) -> int:
        return sum(image.nbytes for image in (self.result.image, *self.result.stages))


class History:
    """Iterates that are thinned evenly to fit the budget. The newest is always kept."""

    def __init__(self, budget_bytes: int = BUDGET_BYTES) -> None:
        self.entries: list[Entry] = []
        self._budget = budget_bytes

    def add(self, entry: Entry) -> None:
        entries = [*self.entries, entry]
        while len(entries) > 1 and (
            len(entries) > MOST_ENTRIES or sum(e.nbytes for e in entries) > self._budget
        ):
            gaps = [
                late.step - early.step for early, late in zip(entries, entries[2:], strict=False)
            ]
            del entries[1 + gaps.index(min(gaps)) if gaps else 0]
        self.entries = entries  # in one go, since the GUI reads it while a worker adds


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
    with atomic_write(path, overwrite=True) as scratch:
        pictures[0].save(
            scratch, "GIF", save_all=True, append_images=pictures[1:], duration=durations, loop=0
        )
