"""Starting points for common kinds of image."""

from typing import Any, NamedTuple

from napari_delad.errors import InputError
from napari_delad.settings.recipe import Recipe


class Preset(NamedTuple):
    title: str
    settings: dict[str, Any]


_EDOF = {
    "psf_model": "edof",
    "background": "wavelet",
    "objects": "dark",
    "sparsity": 1,
}
PRESETS = {
    "standard": Preset("Standard", {}),
    "edof": Preset("EDOF plankton", _EDOF),
    "series": Preset("EDOF plankton series", _EDOF | {"background": "rolling"}),
    "widefield": Preset("Widefield", {"psf_model": "gibson-lanni", "objects": "bright"}),
    "confocal": Preset("Confocal", {"psf_model": "confocal", "objects": "bright"}),
    "unknown": Preset("Unknown blur", {"method": "hs"}),
}


def with_preset(recipe: Recipe, name: str) -> Recipe:
    if name not in PRESETS:
        raise InputError(f"There is no preset called {name!r}. Choose from {', '.join(PRESETS)}.")
    return recipe.changed(**PRESETS[name].settings)
