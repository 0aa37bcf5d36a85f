"""Save an image layer with its axes, scale, units, channel names and recipe."""

from dataclasses import replace
from math import isclose
from typing import Any

from napari_delad.gui.headers import narrowed
from napari_delad.gui.layers import HEADER, RECIPE, SCALE, stated_axes
from napari_delad.image import guess_axes
from napari_delad.io.header import Header, micrometres, seconds
from napari_delad.io.images import write_image
from napari_delad.io.recipes import recipe_from_toml


def write_layer(path: str, data: Any, attributes: dict[str, Any]) -> list[str]:
    pixels = data[0] if attributes.get("multiscale") else data
    metadata = attributes["metadata"]
    whole = metadata.get(HEADER) or Header()
    header = narrowed(whole, attributes["name"], pixels.shape, attributes["scale"])
    if RECIPE in metadata and header is whole:
        header = replace(header, recipe=recipe_from_toml(metadata[RECIPE]))
    axes = _axes(header, pixels.shape, attributes)
    steps, header = header.steps(), placed(header, axes, attributes)
    if metadata.get(SCALE) == tuple(attributes["scale"]):  # a typed step beats the source's scale
        header = header.with_steps(header.steps() | steps)
    # napari's dialog has already asked about overwriting.
    write_image(pixels, path, header, overwrite=True)
    return [path]


def _axes(header: Header, shape: tuple[int, ...], attributes: dict[str, Any]) -> str:
    """Metadata outlives a split or a projection of the layer, so its axes may no longer fit."""
    for axes in (header.axes, header.recipe and header.recipe.axes):
        if axes and len(axes) == len(shape):
            return axes
    shown = shape[: len(attributes["scale"])]
    colour = "S" * (len(shape) - len(shown))
    if (stated := stated_axes(attributes["axis_labels"], attributes["units"])) is not None:
        return stated + colour
    if len(shown) > 2 and micrometres(1, str(attributes["units"][-3])):
        spatial = "ZYX"
    else:  # three or four planes are more often channels than a volume
        spatial = "ZYX" if len(shown) > 2 and shown[-3] > 4 else "YX"
    # The layer knows whether it is colour, so the guess is shown only the leading axes.
    leading = guess_axes((*shown[: -len(spatial)], 1, 1), 2)[:-2]
    return leading + spatial + colour


def placed(header: Header, axes: str, attributes: dict[str, Any]) -> Header:
    """The header with the layer's own scale and position in place of those it was read with.

    napari drops the units of a layer that it splits, and the scale too of a TIFF that it opens.
    """
    known = header.steps()
    steps: dict[str, float | None] = {}
    scale, origin = dict.fromkeys("ZYX", 1.0), dict.fromkeys("ZYX", 0.0)
    placement = (attributes[name] for name in ("scale", "translate", "units"))
    for axis, step, start, unit in zip(axes, *placement, strict=False):
        if str(unit) == "pixel" and axis in known and (step == 1 or isclose(step, known[axis])):
            steps[axis] = known[axis]
            if axis in origin:
                origin[axis] = float(start * known[axis] / step)
        elif axis == "T":
            steps[axis] = seconds(float(step), str(unit))
        elif axis in "ZYX":
            steps[axis] = micrometres(abs(float(step)), str(unit))
            scale[axis] = 1.0 if steps[axis] else float(step)
            origin[axis] = float(start) * (micrometres(1, str(unit)) or 1)
    return replace(
        header.with_steps(steps),
        axes=axes,
        stamp=None,  # or a batch would take the file for one of its own outputs
        unitless_scale=None if set(scale.values()) == {1} else (scale["Z"], scale["Y"], scale["X"]),
        origin=(origin["Z"], origin["Y"], origin["X"]) if any(origin.values()) else None,
    )
