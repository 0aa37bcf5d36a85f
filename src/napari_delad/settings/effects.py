"""Which settings a run reads, given the others."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from napari_delad.settings.psf import (
    BY_CHANNEL,
    MODE_MODELS,
    MODEL_SETTINGS,
    MODEL_TITLES,
    ZERNIKE_TERMS,
)
from napari_delad.settings.recipe import FIELDS, SECTIONS

Values = Mapping[str, Any]
MODEL_SPECIFIC = {name for names in MODEL_SETTINGS.values() for name in names} - {"pixel_um"}
GIVEN_PSF = ("psf_file", "psf_pixels", "psf_spacing_um", "psf_axes")
BACKGROUNDS = {
    "wavelet_levels": ("wavelet", "wavelet-paper"),
    "wavelet_rounds": ("wavelet", "wavelet-paper"),
    "rolling_frames": ("rolling",),
    "flat_file": ("flat-field",),
    "flat_pixels": ("flat-field",),
}
METHODS = {
    **dict.fromkeys(SECTIONS["fast"].model_fields, ("fast", "hs")),
    **dict.fromkeys(SECTIONS["delad"].model_fields, ("delad",)),
    "hessian": ("delad", "fast"),
    **dict.fromkeys(SECTIONS["rl"].model_fields, ("rl",)),
}


def has_given_psf(values: Values) -> bool:
    supplied = values["psf_file"] is not None or values["psf_pixels"] is not None
    return supplied and values["psf_model"] == "given"


def models_in_use(values: Values) -> set[Any]:
    """Return the PSF models of all channels."""
    model, modes = values["psf_model"], values["channel_modes"]
    if modes and model in MODE_MODELS.values():
        return {MODE_MODELS[mode] for mode in modes if mode in MODE_MODELS} or {model}
    return {model}


def why_unused(name: str, values: Values) -> str | None:
    """Return why a run would not read a setting, as the end of a sentence; None if it would."""
    model, given = values["psf_model"], has_given_psf(values)
    if name in METHODS and values["method"] not in ("auto", *METHODS[name]):
        return f"with the method {values['method']}"
    if name == "strength" and values["channel_strengths"]:
        return "beside channel_strengths"
    if name in SECTIONS["hs"].model_fields:
        blind = values["method"] == "hs" or (model == "given" and not given)
        return None if blind else "unless the PSF is estimated"
    if name in BACKGROUNDS and values["background"] not in BACKGROUNDS[name]:
        return f"with the background {values['background']}"
    if name in GIVEN_PSF and not given:
        return "without a given PSF" if model == "given" else f"with the {MODEL_TITLES[model]} PSF"
    if name.endswith("_file") and values[name.replace("_file", "_pixels")] is not None:
        return "beside an array that takes its place"
    if name in ("z_step_um", "stacks"):
        return None if "Z" in (values["axes"] or "Z") else "on an image without a Z axis"
    if name == "channel_modes" and "transmitted" in (values[name] or ()):
        return None
    return _why_not_simulated(name, values) if name in MODEL_SPECIFIC else None


def unused_warnings(values: Values, typed: Iterable[str]) -> Iterator[str]:
    """Yield a sentence for each reason why some of the `typed` settings have no effect."""
    names: dict[str, list[str]] = {}
    for name in typed:
        if values[name] != FIELDS[name].default and (why := why_unused(name, values)):
            names.setdefault(why, []).append(name)
    for why, unused in names.items():
        yield f"{', '.join(unused)} {'has' if len(unused) == 1 else 'have'} no effect {why}."


def _why_not_simulated(name: str, values: Values) -> str | None:
    model = values["psf_model"]
    if not any(name in MODEL_SETTINGS[each] for each in models_in_use(values)):
        if model != "given":
            return f"with the {MODEL_TITLES[model]} PSF"
        return "with a given PSF" if has_given_psf(values) else "with an estimated PSF"
    if name in BY_CHANNEL and values[BY_CHANNEL[name]]:
        return f"beside {BY_CHANNEL[name]}"
    stack = "Z" in (values["axes"] or "Z") and values["stacks"] == "volume"
    if name in ("z_direction", "depth_variant") and not stack:
        return "unless a stack is restored as a volume"
    deep = values["depth_um"] or (stack and values["depth_variant"])
    if name == "n_sample" and not (deep or values["vectorial"]):
        return "in the scalar model while depth_um is 0"
    if name in ZERNIKE_TERMS and values["channel_aberrations"]:
        return "beside channel_aberrations"
    if name == "working_distance_um" and values["design_n_immersion"] is None:
        return "without design_n_immersion"
    return None
