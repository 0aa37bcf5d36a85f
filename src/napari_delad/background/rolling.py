"""The ground that neighbouring frames have in common: uneven light, and dust on the sensor."""

from collections.abc import Iterator, Sequence
from functools import cache

import numpy as np

from napari_delad.background.correct import thinned, usual_level
from napari_delad.image import Array, filled

STRIP = 2**15  # pixels of each frame that are sorted together, within the processor's cache
# Objects and their haze lie on one side of the ground, so the ranks that are kept lie on the other.
KEPT_RANKS = (0.4, 0.85)


def ground_level(frame: Array, dark: bool) -> float:
    """A level that scales with the light, even if a dark object covers most of the frame."""
    return float(np.quantile(thinned(frame), 0.9)) if dark else usual_level(frame)


def flicker_gain(frame: Array, level: float, dark: bool) -> float | None:
    """What brings a neighbour's `ground_level` to `level`, or None if it is blank."""
    sparse = filled(thinned(frame).astype(np.float32))
    if np.ptp(sparse) == 0:
        return None
    own = ground_level(sparse, dark)
    return level / own if dark and own > 0 and level > 0 else 1.0


def rolling_background(frames: Sequence[Array], gains: Sequence[float], dark: bool) -> Array:
    """A trimmed mean at each pixel of the frames, each times its gain."""
    count, shape = len(frames), frames[0].shape
    first, last = (round(share * count) for share in KEPT_RANKS)
    kept = range(first, max(last, first + 1))
    lower, higher = (np.fmin, np.fmax) if dark else (np.fmax, np.fmin)
    flat = [frame.reshape(-1) for frame in frames]
    ground = np.empty(flat[0].size, np.float32)
    buffer = np.empty((count + 1, min(STRIP, ground.size)), np.float32)
    for start in range(0, ground.size, STRIP):
        out = ground[start : start + STRIP]
        spare, *rows = buffer[:, : len(out)]
        for row, frame, gain in zip(rows, flat, gains, strict=True):
            np.multiply(frame[start : start + STRIP], np.float32(gain), out=row, casting="unsafe")
        for a, b in _comparisons(count):
            lower(rows[a], rows[b], out=spare)
            higher(rows[a], rows[b], out=rows[b])
            rows[a], spare = spare, rows[a]
        out[:] = rows[kept[0]]
        with np.errstate(invalid="ignore"):
            for rank in kept[1:]:
                out += rows[rank]
        out /= len(kept)
    return filled(ground.reshape(shape))


@cache
def _comparisons(count: int) -> list[tuple[int, int]]:
    """Batcher's merge exchange: the fixed pairs that sort whole arrays at once."""

    def pairs() -> Iterator[tuple[int, int]]:
        top = (count - 1).bit_length() - 1
        for bit in (1 << power for power in range(top, -1, -1)):
            limit, wanted, distance = 1 << top, 0, bit
            while distance:
                yield from ((i, i + distance) for i in range(count - distance) if i & bit == wanted)
                limit, wanted, distance = limit >> 1, bit, limit - bit

    return list(pairs())
