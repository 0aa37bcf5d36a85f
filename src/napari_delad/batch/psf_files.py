"""The work of `delad psf`: simulate a PSF, or find it from beads or an image, and write it.

Each way imports only what it needs, so that simulating a PSF does not wait for torch.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from napari_delad.batch.paths import ProtectedFiles
from napari_delad.errors import InputError
from napari_delad.events import outcome
from napari_delad.image import Array
from napari_delad.io.header import Header
from napari_delad.io.images import check_output_name, read_image, write_image
from napari_delad.settings.psf import FITTED_SETTING
from napari_delad.settings.recipe import CHOSEN, Recipe


class PsfFile(NamedTuple):
    psf: Array
    recipe: Recipe
    notes: Sequence[str] = ()
    by_channel: bool = False

    def write(self, path: Path, overwrite: bool) -> None:
        spatial = "ZYX" if self.psf.ndim - self.by_channel == 3 else "YX"
        axes = "C" + spatial if self.by_channel else spatial
        step = self.recipe.psf.z_step_um if "Z" in axes else None
        write_image(self.psf, path, Header(axes, self.recipe.psf.pixel_um, step), overwrite)


def check_output(output: Path, inputs: Sequence[Path | None], recipe: Recipe) -> None:
    check_output_name(output)
    used = (*inputs, recipe.psf.psf_file, recipe.ground.flat_file)
    ProtectedFiles([Path(path).absolute() for path in used if path]).check(output)


def simulated(recipe: Recipe, planes: int | None) -> PsfFile:
    from napari_delad.pipeline.psfs import simulated_by_channel
    from napari_delad.pipeline.resolve import Resolver

    if planes is not None and planes < 1:
        raise InputError(f"A stack cannot have {planes} planes.")
    resolved = Resolver(recipe, None).resolved()
    recipe = resolved.recipe
    if recipe.psf.psf_model == "given":
        raise InputError("Give the optics, a --psf-model, an --image or --beads.")
    if planes is not None and recipe.psf.psf_model in FITTED_SETTING:
        raise InputError(f"The {recipe.psf.psf_model} PSF is 2D. Leave out --planes.")
    psf = simulated_by_channel(recipe.psf, planes)
    return PsfFile(psf, recipe, resolved.notes, psf.ndim > (2 if planes is None else 3))


def from_beads(path: Path, recipe: Recipe) -> PsfFile:
    from napari_delad.psf.beads import distil_psf

    pixels, header = read_image(path)
    recipe = recipe.only(*CHOSEN)
    if (axes := recipe.axes or header.axes) not in (None, "YX", "ZYX"):
        raise InputError(
            f"{path} has the axes {axes}, and beads must be one channel's YX or ZYX. Save that "
            "alone, or if its planes are depths, add --axes ZYX."
        )
    pixel, step = recipe.psf.pixel_um or header.pixel_um, recipe.psf.z_step_um or header.z_step_um
    found = distil_psf(pixels)
    widths = " x ".join(f"{width:.2f}" for width in found.fwhm_px)
    note = f"{found.beads_used} of {found.beads_found} beads were used. FWHM: {widths} px."
    return PsfFile(found.psf, recipe.changed(pixel_um=pixel, z_step_um=step), [note])


def from_image(path: Path, recipe: Recipe) -> PsfFile:
    """Return the PSF that a run would use: simulated from the optics, fitted, or found blind."""
    from napari_delad.pipeline.calibrate import calibrate
    from napari_delad.pipeline.dataset import arrange, open_input
    from napari_delad.pipeline.resolve import resolve

    pixels, header = open_input(path)
    resolved = resolve(recipe, pixels, header)
    recipe, notes = resolved.recipe, resolved.notes
    dataset = arrange(pixels, recipe)
    blind = recipe.method == "hs"
    found, _ = outcome(calibrate(dataset, recipe if blind else recipe.changed(method="fast")))
    if not found.blurred:
        raise InputError(f"No blur was found in {path}.")
    by_channel = found.psf.ndim > len(dataset.stack.frame_shape)
    return PsfFile(found.psf, found.recipe, [*notes, *dataset.notes, *found.notes], by_channel)
