"""A header to and from OME-Zarr: versions 0.1 to 0.6 are read, and 0.5 is written."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import zarr

from napari_delad.io.header import Header, micrometres, seconds
from napari_delad.io.recipes import recipe_to_toml
from napari_delad.io.series import (
    Groups,
    Record,
    Series,
    axis_roles,
    indices_of,
    read_record,
    with_recipe,
)

OURS = "napari-delad"
AXIS_TYPES = {"T": "time", "C": "channel", "Z": "space", "Y": "space", "X": "space"}
UNITS = {"time": "second", "space": "micrometer"}


def open_series(path: Path) -> list[Series]:
    root = zarr.open(path, mode="r")
    if isinstance(root, zarr.Array):
        return [Series("", Header(), [root])]
    return [_described(group) for group in _images(root, path)]


def _ome(group: zarr.Group) -> dict[str, Any]:
    attributes: dict[str, Any] = group.attrs.asdict()
    return dict(attributes.get("ome", attributes))


def _images(group: zarr.Group, folder: Path) -> Iterator[zarr.Group]:
    """The image itself, or those in a plate or in the output of bioformats2raw."""
    if "multiscales" in _ome(group):
        yield group
        return
    # Listed from the folder because zarr warns of each stray file among a group's members.
    names = [entry.name for entry in folder.iterdir() if entry.is_dir()]
    for name in sorted(names, key=lambda name: (len(name), name)):
        if isinstance(member := group.get(name), zarr.Group):
            yield from _images(member, folder / name)


def _described(group: zarr.Group) -> Series:
    ome = _ome(group)
    pyramid = ome["multiscales"][0]
    levels: list[Any] = [group[dataset["path"]] for dataset in pyramid["datasets"]]
    shape = levels[0].shape
    axes = _axes(pyramid)
    letters = [_letter(axis) for axis in axes]

    scale, shift = np.ones(len(shape)), np.zeros(len(shape))
    for move in _moves(pyramid):
        factor = move.get("scale", 1)
        scale, shift = scale * factor, shift * factor + move.get("translation", 0)
    steps, origin = {}, dict.fromkeys("ZYX", 0.0)
    for letter, axis, step, start in zip(letters, axes, scale, shift, strict=True):
        steps[letter] = (seconds if letter == "T" else micrometres)(float(step), axis.get("unit"))
        if letter in origin:
            origin[letter] = float(start * (micrometres(1, axis.get("unit")) or 0))

    channels = (ome.get("omero") or {}).get("channels", ())
    header = Header(
        axes=None if "?" in letters[-2:] else axis_roles(letters, shape),
        channel_names=tuple(channel.get("label") or "" for channel in channels),
    ).with_steps(steps)
    ours: Any = group.attrs.get(OURS, {})
    record = record_in(group)
    if any(origin.values()) and record is None:
        header = replace(header, origin=(origin["Z"], origin["Y"], origin["X"]))
    return Series(group.path, with_recipe(header, ours.get("recipe")), levels, record)


def _axes(pyramid: dict[str, Any]) -> list[dict[str, str]]:
    """They were fixed before 0.3, bare names in 0.3, and moved to coordinate systems in 0.6."""
    if "coordinateSystems" in pyramid:
        output = pyramid["datasets"][0]["coordinateTransformations"][0]["output"]
        systems = {system["name"]: system for system in pyramid["coordinateSystems"]}
        return list(systems[output["name"]]["axes"])
    listed = "tczyx" if pyramid.get("version") in ("0.1", "0.2") else pyramid["axes"]
    return [{"name": axis} if isinstance(axis, str) else axis for axis in listed]


def _moves(pyramid: dict[str, Any]) -> list[dict[str, Any]]:
    """The scalings and shifts that place the finest level, in order."""
    moves = list(pyramid["datasets"][0].get("coordinateTransformations") or ())
    if "coordinateSystems" not in pyramid:  # from 0.6 on, the pyramid's own lead to other systems
        moves += pyramid.get("coordinateTransformations") or ()
    return [step for move in moves for step in move.get("transformations", [move])]


def _letter(axis: dict[str, str]) -> str:
    name = axis["name"].upper()
    by_type = {"time": "T", "channel": "C"}.get(axis.get("type", ""))
    return by_type or (name if name in AXIS_TYPES else "?")


def record_in(group: zarr.Group) -> Record | None:
    ours: Any = group.attrs.get(OURS, {})
    return read_record(ours.get("record"))


def zarr_groups(axes: str) -> Groups:
    """OME-Zarr takes its axes in the order TCZYX, and has colour only as channels."""
    groups = {axis: indices_of("CS" if axis == "C" else axis, axes) for axis in AXIS_TYPES}
    return {axis: group for axis, group in groups.items() if group}


def attributes_of(
    header: Header, record: Record, levels: int, ranges: Mapping[int, Sequence[float]]
) -> dict[str, Any]:
    """`ranges` has the lowest and highest value of each channel, where they are known."""
    sizes = record.stored_sizes()
    pyramid = _pyramid(header, "".join(sizes), levels)
    ome: dict[str, Any] = {"version": "0.5", "multiscales": [pyramid]}
    if header.channel_names and len(header.channel_names) == sizes.get("C", 1):
        named = enumerate(header.channel_names)
        ome["omero"] = {"channels": [_rendering(name, *ranges.get(n, (0, 1))) for n, name in named]}
    ours = {"record": record.to_json()}
    if header.recipe is not None:
        ours["recipe"] = recipe_to_toml(header.recipe)
    return {"ome": ome, OURS: ours}


def _pyramid(header: Header, letters: str, levels: int) -> dict[str, Any]:
    steps = header.steps()
    scale = dict(zip("ZYX", header.unitless_scale or (), strict=False)) | steps
    origin = dict(zip("ZYX", header.origin or (), strict=False))
    finest = np.array([scale.get(axis, 1.0) for axis in letters], float)
    start = np.array([origin.get(axis, 0.0) for axis in letters], float)
    datasets = []
    for halvings in range(levels):
        step = finest * [2**halvings if axis in "YX" else 1 for axis in letters]
        moves = [
            {"type": "scale", "scale": step.tolist()},
            # A position is that of a pixel's centre.
            {"type": "translation", "translation": (start + (step - finest) / 2).tolist()},
        ]
        datasets.append({"path": str(halvings), "coordinateTransformations": moves})
    axes = [
        {"name": axis.lower(), "type": AXIS_TYPES[axis]}
        | ({"unit": UNITS[AXIS_TYPES[axis]]} if axis in steps else {})
        for axis in letters
    ]
    return {"axes": axes, "datasets": datasets}


def _rendering(name: str, low: float, high: float) -> dict[str, Any]:
    """The format has a place for a channel's name only beside a colour and a range."""
    window = {"min": low, "max": high, "start": low, "end": high}
    return {"label": name, "color": "FFFFFF", "window": window}
