"""From files to files."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from napari_delad.errors import InputError
from napari_delad.io.images import check_output_name, read_image, write_image
from napari_delad.pipeline.api import combined
from napari_delad.pipeline.job import Job
from napari_delad.pipeline.metadata import with_header
from napari_delad.pipeline.scene import Scene
from napari_delad.settings.recipe import Recipe


class Task(NamedTuple):
    source: Path
    target: Path
    recipe: Recipe
    typed: set[str]


def plan_outputs(
    inputs: Sequence[Path],
    output: Path,
    recipe_file: Path | None,
    preset: str | None,
    settings: dict[str, Any],
) -> list[Task]:
    """Pair each input with its output, and refuse a plan in which any file would be lost."""
    recipe = combined(recipe_file, preset, settings)
    if len(inputs) == 1 and (not output.is_dir() or output.suffix == ".zarr"):
        check_output_name(output)
        targets = [output]
    else:
        targets = [output / f"{source.stem.removesuffix('.ome')}.ome.tif" for source in inputs]
    for target, count in Counter(targets).items():
        if count > 1:
            raise InputError(f"{count} inputs would all be written to {target}. Run them apart.")
    named = [*inputs, recipe.psf.psf_file, recipe.ground.flat_file]
    read = {Path(path).resolve() for path in named if path}
    for target in targets:
        if target.resolve() in read:
            raise InputError(f"{target} is an input, and is never replaced. Choose another output.")
    return [Task(*pair, recipe, set(settings)) for pair in zip(inputs, targets, strict=True)]


def restore_file(task: Task, overwrite: bool) -> Iterator[tuple[float, tuple[str, ...]]]:
    """Yield the progress and the notes; a progress of 1 comes once, when the file is written."""
    if task.target.exists() and not overwrite:
        raise InputError(f"{task.target} already exists. Choose another name, or add --overwrite.")
    try:
        task.target.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"The folder {task.target.parent} cannot be made: {error}") from error
    image, header = read_image(task.source)
    recipe, notes = with_header(task.recipe, header, task.typed)
    for step in Job(Scene(image, recipe), recipe, notes).steps():
        yield 0.99 * step.progress, ()
    assert step.snapshot is not None
    result = step.snapshot()
    header = replace(
        header,
        axes=result.recipe.axes,
        pixel_um=result.recipe.psf.pixel_um,
        z_step_um=result.recipe.psf.z_step_um,
        recipe=result.recipe,
    )
    write_image(result.image, task.target, header, overwrite)
    yield 1, result.notes
