"""The engines, with what the pipeline must know to run and tile each."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from napari_delad.settings.recipe import Recipe
from napari_delad.solvers import admm, delad, richardson_lucy
from napari_delad.solvers.problem import Iterate, Problem


class Method(NamedTuple):
    restore: Callable[[Problem, Recipe], Iterator[Iterate]]
    copies: tuple[int, int]
    """Peak memory for a plane and for a volume, in float32 copies of the blur's grid."""
    open_ended: bool = False
    """Whether it goes on yielding after its planned end."""
    tight: bool = False
    """Whether it works on the blur's tight grid."""
    aligned: bool = False
    """Whether it halves the grid, so that the window must lie alike on every tile's."""


METHODS = {
    "delad": Method(delad.restore, (64, 72), open_ended=True, aligned=True),
    "fast": Method(admm.restore, (64, 56)),
    "hs": Method(admm.restore, (44, 56)),
    "rl": Method(richardson_lucy.restore, (18, 14), open_ended=True, tight=True),
}
