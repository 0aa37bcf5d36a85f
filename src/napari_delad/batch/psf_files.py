"""The work of `delad psf` and `delad beads`: make a PSF or a report on beads, and write it.

Each way imports only what it needs, so that simulating a PSF does not wait for torch.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from napari_delad.batch.paths import ProtectedFiles
from napari_delad.errors import InputError
from napari_delad.events import outcome
from napari_delad.image import Array
from napari_delad.io.atomic import atomic_write
from napari_delad.io.header import Header
from napari_delad.io.images import check_output_name, write_image
from napari_delad.settings.psf import FITTED_SETTING
from napari_delad.settings.recipe import Recipe

if TYPE_CHECKING:
    from napari_delad.measure.beads import BeadReport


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


def from_beads(path: Path, recipe: Recipe, fit: bool, bead_um: float | None) -> PsfFile:
    """Return the mean of the beads or, with `fit`, the model that is fitted to it."""
    from napari_delad.pipeline.beads import open_beads
    from napari_delad.psf.beads import distil_psf

    image = open_beads(path, recipe)
    recipe = recipe.changed(pixel_um=image.optics.pixel_um, z_step_um=image.optics.z_step_um)
    if fit:
        fitted = image.fitted(bead_um)
        return PsfFile(fitted.psf, recipe, [fitted.describe(), *fitted.notes])
    found = distil_psf(image.channel(image.only_channel()))
    return PsfFile(found.psf, recipe, [found.describe()])


def report_on_beads(
    path: Path, recipe: Recipe, bead_um: float | None, table: Path | None, overwrite: bool
) -> "BeadReport":
    """Measure the beads of a file, and write their `table` if one is named."""
    from napari_delad.pipeline.beads import open_beads

    if table is None:
        return open_beads(path, recipe).report(bead_um)
    if table.suffix.lower() != ".csv":
        raise InputError(f"The table is a CSV file, so {table} must end in .csv.")
    ProtectedFiles([path.absolute()]).check(table)
    with atomic_write(table, overwrite) as scratch:
        report = open_beads(path, recipe).report(bead_um)
        scratch.write_text(report.table_csv(), encoding="utf-8")
    return report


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
