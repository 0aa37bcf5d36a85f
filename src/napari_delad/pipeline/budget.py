"""What an engine's grid costs in memory, and the tiles that a budget therefore calls for."""

from functools import cached_property, partial
from math import prod

import torch

from napari_delad.cache import Cache
from napari_delad.device import MACHINE_SHARE, choose_device, default_budget, device_budget
from napari_delad.errors import InputError
from napari_delad.image import Array, Shape, StoredArray, box_shape, whole_box
from napari_delad.model.noise import SpectrumStatistics
from napari_delad.model.operators import COMPACT, padding
from napari_delad.pipeline.survey import HELD_PIXELS
from napari_delad.pipeline.tiling import Tile, least_reach, reach, smallest_tile, split
from napari_delad.settings.recipe import Recipe
from napari_delad.solvers.methods import Method

FRAME_COPIES = 4  # raw, corrected, their background and the result
MOST_WORK = 6  # times that on the whole frame; past it, margins are narrowed
CROWDED_PIXELS = 2**16  # up to this, spare room on the grid costs more time than it is worth


class Tiler:
    def __init__(
        self, engine: Method, psf: Array, statistics: SpectrumStatistics, kept: Cache
    ) -> None:
        self._engine, self._psf, self._statistics, self._kept = engine, psf, statistics, kept
        self._padding = padding(torch.from_numpy(psf), engine.tight, engine.aligned)
        self._least = least_reach(psf)
        self.cramped = False
        """Whether margins had to be narrower than the PSF calls for."""

    def tiles(self, shape: Shape, recipe: Recipe, budget: float | None) -> list[Tile]:
        """Cut a frame so that a tile fits the budget, beside what is held of the frame itself."""
        reserved, whole = 4 * FRAME_COPIES * min(prod(shape), HELD_PIXELS), whole_box(shape)
        least = self.cost(self.smallest(shape)) + reserved
        if recipe.memory_gb is None:
            budget = budget or default_budget()
            most = budget / MACHINE_SHARE
        else:
            budget = most = recipe.memory_gb * 1e9
        if least > most:
            raise InputError(
                f"With a PSF of shape {self._psf.shape}, this needs {least / 1e9 + 0.005:.2f} GB "
                f"even in tiles, and may use {most / 1e9:.3g} GB. Raise memory_gb, crop the PSF, "
                "or choose the method 'rl', which needs the least."
            )
        budget = budget if least < budget else most
        return self.split(
            Tile(whole, whole), device_budget(choose_device(recipe.device), budget - reserved)
        )

    def split(self, tile: Tile, budget: float) -> list[Tile]:
        whole = self.cost(box_shape(tile.outer))
        if whole <= budget:
            return [tile]
        wanted = self._reach
        if len(wanted) == 2:
            # The prior carries an error in a faint halo further than a filter does.
            wanted = [max(far, 3 * k // 2) for far, k in zip(wanted, self._psf.shape, strict=True)]
        for share in (1, 0.7, 0.45, 0.2, 0):
            bounds = zip(self._least, wanted, strict=True)
            margins = [round(least + share * (full - least)) for least, full in bounds]
            tiles = split(tile, margins, self.cost, budget)
            cost = self.cost(box_shape(tiles[0].outer))
            if cost <= budget and cost * len(tiles) <= MOST_WORK * whole:
                break
        self.cramped |= margins != wanted
        return tiles

    def smallest(self, shape: Shape) -> Shape:
        return smallest_tile(shape, self._least)

    def cost(self, shape: Shape) -> float:
        """In bytes."""
        sides = map(sum, zip(shape, self._padding, self.spare(shape), strict=True))
        return 4 * self._engine.copies[len(shape) - 2] * prod(sides)

    def spare(self, shape: Shape) -> list[int]:
        """Room on the grid for ringing to fade before it reaches the opposite edge."""
        volume = len(shape) == 3
        if (volume and self._engine.tight) or prod(shape) <= CROWDED_PIXELS:
            return [0] * len(shape)
        most = [n // 8 for n in shape]
        if volume:
            most = [n // 3 * (k <= COMPACT) for n, k in zip(shape, self._psf.shape, strict=True)]
        parts = zip(self._reach, self._least, most, strict=True)
        return [min(5 * (far - near), room) for far, near, room in parts]

    @cached_property
    def _reach(self) -> list[int]:
        key = (StoredArray(self._psf), self._statistics)
        return self._kept.get("reach", key, partial(reach, self._psf, self._statistics))
