"""Turn what a file says about itself into settings."""

from typing import Any

from napari_delad.errors import InputError
from napari_delad.io.header import Header
from napari_delad.settings.recipe import Recipe

IMMERSIONS = (1.0, 1.333, 1.515)


def read_settings(header: Header) -> dict[str, Any]:
    """The settings that `header` states."""
    stated = {name: getattr(header, name) for name in ("axes", "pixel_um", "z_step_um", "na")}
    stated["n_immersion"] = header.n_immersion
    known = [nm for nm in header.wavelengths_nm or () if nm]
    if known:
        stated["wavelength_nm"] = known[0]
    if known and len(header.wavelengths_nm or ()) > 1:
        # A transmitted-light channel has no wavelength of its own.
        stated["channel_wavelengths_nm"] = tuple(
            nm or known[0] for nm in header.wavelengths_nm or ()
        )
    return {name: value for name, value in stated.items() if value is not None}


def assumed_settings(header: Header) -> dict[str, Any]:
    """Where the file has an NA but no immersion: the commonest medium that allows that NA."""
    if header.na is None or header.n_immersion is not None:
        return {}
    return {"n_immersion": next((n for n in IMMERSIONS if header.na < 0.96 * n), 1.78)}


def optical_model(header: Header) -> str | None:
    """The PSF model to simulate, if the file gives the optics that cannot be assumed."""
    if header.na is None or header.pixel_um is None:
        return None
    return "confocal" if header.confocal else "gibson-lanni"


def with_header(recipe: Recipe, header: Header, typed: set[str]) -> tuple[Recipe, list[str]]:
    """Fill in what neither the recipe nor the `typed` settings say, and tell what was used."""
    current, defaults = recipe.flat(), Recipe().flat()
    offered = assumed_settings(header) | read_settings(header)
    if recipe.psf.na is not None and "na" not in typed:  # the recipe has optics of its own
        offered = {n: v for n, v in offered.items() if n in ("axes", "pixel_um", "z_step_um")}
    if "wavelength_nm" in typed:
        offered.pop("channel_wavelengths_nm", None)
    used = {n: v for n, v in offered.items() if n not in typed and current[n] == defaults[n]}
    psf = recipe.psf
    unchosen = psf.psf_model == "given" and psf.psf_file is None and psf.psf_pixels is None
    if unchosen and "na" in used and recipe.method != "hs" and (model := optical_model(header)):
        used["psf_model"] = model
    filled = recipe.changed(**used)
    if filled.psf.psf_model not in ("gibson-lanni", "confocal", "focus-sweep"):
        return filled, []
    if header.oblong_pixel_um and filled.psf.pixel_um is None:
        raise InputError(
            f"The pixels are {header.oblong_pixel_um} µm, and a simulated PSF needs square ones. "
            "Resample the image, or give a measured PSF."
        )
    read = [name for name in used if name in read_settings(header) and used[name] != "YX"]
    assumed = [
        name
        for name in ("wavelength_nm", "n_immersion")
        if name not in {*read, *typed} and (name in used or recipe.psf.na is None)
    ]
    values = filled.flat()
    return filled, [
        f"{how}: {', '.join(f'{name} = {values[name]}' for name in names)}."
        for how, names in (("Read from the file", read), ("Assumed", assumed))
        if names
    ]
