"""Check that the copy of the package under the given folder is whole and restores its sample."""

import sys
from pathlib import Path

import numpy as np
from npe2 import PluginManifest

import napari_delad
from napari_delad.cli import main
from napari_delad.io.images import read_image
from napari_delad.samples import FOLDER, load_sample

package = Path(napari_delad.__file__).parent
assert package.is_relative_to(sys.argv[1]), f"{package} is not the installed copy"
PluginManifest.from_file(package / "napari.yaml").validate_imports()

source, recipe = (str(FOLDER / f"fluorescence.{suffix}") for suffix in ("png", "toml"))
assert main(["run", source, "--recipe", recipe, "-o", "restored.tif"]) == 0
sample = load_sample("fluorescence")
before, after = (
    np.std(image.astype(float) - sample.truth)
    for image in (sample.image, read_image("restored.tif").pixels)
)
assert after < before / 2, (before, after)
print("The installed package restores its sample.")
