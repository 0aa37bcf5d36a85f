"""How the axes of an image lie in a stored array, which may reorder and merge them."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from napari_delad.image import Array, Box, Shape


class Layout:
    """The stored array is `image.transpose(order).reshape(stored_shape)`."""

    def __init__(self, shape: Shape, order: Sequence[int], stored_shape: Shape) -> None:
        self.shape, self.order = shape, tuple(order)
        self.groups: list[list[int]] = []
        """For each stored axis, the image's axes that it merges, without those of length 1."""
        left = [axis for axis in order if shape[axis] > 1]
        for length in stored_shape:
            group: list[int] = []
            while left and self._length(group) < length:
                group.append(left.pop(0))
            self.groups.append(group)
        if left or tuple(map(self._length, self.groups)) != stored_shape:
            raise ValueError(f"an image of shape {shape} does not fit an array of {stored_shape}")

    def pieces(self, picks: Sequence[range]) -> Iterator[tuple[Box, Box]]:
        """Cut ascending ranges, one an axis, into boxes of the stored array.

        Each comes as its place among the picked pixels and its place in the stored array.
        """
        outer = [axis for group in self.groups for axis in self._outer(group, picks)]
        for position in np.ndindex(*(len(picks[axis]) for axis in outer)):
            place = [slice(None)] * len(picks)
            for axis, index in zip(outer, position, strict=True):
                place[axis] = slice(index, index + 1)
            part = [pick[where] for pick, where in zip(picks, place, strict=True)]
            yield tuple(place), tuple(self._run(group, part) for group in self.groups)

    def folded(self, piece: Array) -> Array:
        lengths = [prod(piece.shape[axis] for axis in group) for group in self.groups]
        return piece.transpose(self.order).reshape(lengths)

    def unfolded(self, stored: Any, shape: Sequence[int]) -> Array:
        ordered = np.asarray(stored).reshape([shape[axis] for axis in self.order])
        return ordered.transpose(np.argsort(self.order))

    def _length(self, axes: Sequence[int]) -> int:
        return prod(self.shape[axis] for axis in axes)

    def _outer(self, group: list[int], picks: Sequence[range]) -> list[int]:
        """The axes to take an index at a time, so that the rest of the group is one slice."""
        count = max(len(group) - 1, 0)
        while count and len(picks[group[count]]) == self.shape[group[count]]:
            if picks[group[count - 1]].step != 1:
                break
            count -= 1
        return group[:count]

    def _run(self, group: list[int], picks: Sequence[range]) -> slice:
        first = last = 0
        for axis in group:
            first = first * self.shape[axis] + picks[axis][0]
            last = last * self.shape[axis] + picks[axis][-1]
        return slice(first, last + 1, picks[group[-1]].step if group else 1)
