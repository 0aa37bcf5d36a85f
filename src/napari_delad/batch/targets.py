"""Name the output of each input, and refuse names by which a file would be lost."""

from collections.abc import Sequence
from pathlib import Path

from napari_delad.batch.guard import Guard
from napari_delad.batch.inputs import absolute, find_inputs, is_one_image
from napari_delad.errors import InputError
from napari_delad.io.images import READERS, WRITERS, check_output_name
from napari_delad.settings.batch import BatchSettings
from napari_delad.settings.recipe import Recipe

SUFFIXES = {"tif": ".ome.tif", "zarr": ".ome.zarr", "png": ".png"}


class Targets:
    def __init__(
        self,
        inputs: Sequence[str | Path],
        output: str | Path,
        recipe: Recipe,
        options: BatchSettings,
    ) -> None:
        slashed, output = str(output).endswith(("/", "\\")), absolute(output)
        aids = {absolute(name) for name in (recipe.psf.psf_file, recipe.ground.flat_file) if name}
        names, self._suffix = find_inputs(inputs, output, aids), SUFFIXES[options.format]
        self.folder: Path | None = None
        if output.suffix.lower() in READERS and len(names) > 1:
            raise InputError(
                f"{output} is named like an image, but {len(names)} inputs need a folder."
            )
        lone = len(inputs) == 1 and is_one_image(absolute(inputs[0]))
        if output.suffix.lower() in READERS or (
            lone and output.suffix and not (slashed or output.is_dir())
        ):
            check_output_name(output)
            if (
                options.format != "tif"
                and WRITERS[output.suffix.lower()] != WRITERS[f".{options.format}"]
            ):
                raise InputError(f"{output} is not of the format {options.format}.")
            self.first = dict.fromkeys(names, output)
        else:
            self.folder = output
            self.first = {
                source: output / name.with_name(self._name(name)) for source, name in names.items()
            }
        self._guard, self._sources = Guard([*names, *aids]), dict[Path, Path]()
        for source, target in self.first.items():
            self._take(source, target)

    def of(self, source: Path, series: int) -> Path:
        target = self.first[source]
        if series:
            self._take(source, target := target.with_name(self._name(source, f".series{series}")))
        return target

    def _name(self, source: Path, more: str = "") -> str:
        return source.stem.removesuffix(".ome") + more + self._suffix

    def _take(self, source: Path, target: Path) -> None:
        if (other := self._sources.setdefault(target, source)) != source:
            raise InputError(
                f"{other} and {source} would both be written to {target}. Give them different "
                "output folders, or a quoted pattern, which keeps subfolders."
            )
        self._guard.check(target)
