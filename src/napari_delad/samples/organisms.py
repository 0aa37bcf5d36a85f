"""Drawings of plankton, as the share of light that each pixel absorbs."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from PIL import Image, ImageDraw

from napari_delad.image import Array

SUPERSAMPLING = 4


class Sketch:
    """A square to draw on. Points are complex numbers within the unit circle."""

    def __init__(self, side_px: int, angle: float) -> None:
        self._half = side_px * SUPERSAMPLING / 2
        self._turn = np.exp(1j * angle) * self._half * 0.96
        self._image = Image.new("F", (side_px * SUPERSAMPLING,) * 2)
        self._pen = ImageDraw.Draw(self._image)

    def _pixels(self, points: Array) -> list[tuple[float, float]]:
        return [(self._half + p.real, self._half + p.imag) for p in points * self._turn]

    def shape(self, outline: Array, dark: float) -> None:
        self._pen.polygon(self._pixels(outline), fill=dark)

    def line(self, points: Array, width: float, dark: float) -> None:
        pixels = max(2, round(width * self._half))
        self._pen.line(self._pixels(points), fill=dark, width=pixels, joint="curve")

    def oval(self, centre: complex, long: float, short: float, dark: float) -> None:
        t = np.linspace(0, 2 * np.pi, 48)
        self.shape(centre + long * np.cos(t) + 1j * short * np.sin(t), dark)

    def ray(self, start: complex, angle: float, length: float, width: float, bend: float) -> Array:
        """Draw a curved bristle that thins towards its tip, and return its points."""
        points = (
            start + np.cumsum(np.exp(1j * (angle + bend * np.linspace(0, 1, 16)))) * length / 16
        )
        points = np.insert(points, 0, start)
        for part in range(4):
            self.line(points[4 * part : 4 * part + 5], width * (1 - 0.18 * part), 0.8)
        return points

    def absorption(self) -> Array:
        return np.asarray(self._image.reduce(SUPERSAMPLING))


def copepod(sketch: Sketch, rng: Generator) -> None:
    sweep = rng.uniform(0.4, 1.1)
    for side in (-1, 1):
        antenna = sketch.ray(0.4, side * 1.3, 0.88, 0.035, side * sweep)
        for at in antenna[4::3]:
            sketch.ray(at, side * rng.uniform(2.2, 2.9), 0.1, 0.01, 0)
        for leg in range(4):
            sketch.ray(0.12 - 0.1 * leg + side * 0.08j, side * 2.2, 0.17, 0.018, side * 0.6)
    tail = sketch.ray(-0.3, np.pi, 0.34, 0.085, rng.uniform(-0.5, 0.5))[-1]
    for fan in (-0.45, -0.2, 0.2, 0.45):
        sketch.ray(tail, np.pi + fan, 0.24, 0.012, fan / 2)
    t = np.linspace(0, 2 * np.pi, 64)
    body = 0.06 + 0.4 * np.cos(t) + 0.135j * np.sin(t) * (1 + 0.18 * np.cos(t))
    sketch.shape(body, 0.85)
    sketch.shape(0.06 + (body - 0.06) * 0.86, rng.uniform(0.5, 0.65))
    for x in (-0.22, -0.13, -0.04, 0.06):
        sketch.line(x + np.array([-0.1j, -0.015, 0.1j]), 0.014, 0.85)
    sketch.oval(0.12, 0.2, 0.035, 0.93)
    sketch.oval(0.39, 0.025, 0.025, 0.97)


def diatom_chain(sketch: Sketch, rng: Generator) -> None:
    cells, bend, bristly = rng.integers(7, 12), rng.uniform(-0.35, 0.35), rng.random() < 0.6
    step = 1.5 / cells
    for x in np.linspace(-0.75, 0.75, cells):
        centre, along = x + 1j * bend * (x**2 - 0.3), np.exp(1j * np.arctan(2 * bend * x))
        box = along * np.array([1 + 1j, -1 + 1j, -1 - 1j, 1 - 1j]) * step * 0.46
        for side in (-1, 1) if bristly else ():
            sketch.ray(
                centre, np.angle(along) + side * rng.uniform(1.2, 1.7), 0.3, 0.011, side * 0.5
            )
        sketch.shape(centre + box, 0.8)
        sketch.shape(centre + box * 0.72, 0.3)
        sketch.oval(centre, step * 0.2, step * 0.2, 0.85)


def radiolarian(sketch: Sketch, rng: Generator) -> None:
    spines = rng.integers(12, 22)
    for angle in np.linspace(0, 2 * np.pi, spines, endpoint=False):
        sketch.ray(0, angle + rng.normal(0, 0.04), rng.uniform(0.65, 1), 0.045, 0)
    sketch.oval(0, 0.45, 0.45, 0.8)
    for count, ring in ((16, 0.35), (10, 0.23)):
        for angle in np.linspace(0, 2 * np.pi, count, endpoint=False):
            sketch.oval(ring * np.exp(1j * angle), 0.045, 0.045, 0.25)
    sketch.oval(0, 0.14, 0.14, 0.95)


def marine_snow(sketch: Sketch, rng: Generator) -> None:
    for _ in range(rng.integers(2, 6)):
        centre = complex(*rng.uniform(-0.35, 0.35, 2))
        sketch.oval(centre, rng.uniform(0.2, 0.5), rng.uniform(0.2, 0.5), rng.uniform(0.5, 0.9))


# Each kind with its number per megapixel, and its least and greatest size in pixels.
KINDS: list[tuple[Callable[[Sketch, Generator], None], int, tuple[int, int]]] = [
    (copepod, 8, (130, 250)),
    (diatom_chain, 5, (130, 220)),
    (radiolarian, 6, (70, 130)),
    (marine_snow, 26, (8, 22)),
]
