"""Write the shipped samples from their seeds."""

import imageio.v3 as iio

from napari_delad.io.recipes import save_recipe
from napari_delad.samples import FOLDER
from napari_delad.samples.fluorescence import simulate_fluorescence
from napari_delad.samples.plankton import simulate_plankton

for name, sample in {
    "plankton": simulate_plankton(seed=1),
    "fluorescence": simulate_fluorescence(seed=1),
}.items():
    iio.imwrite(FOLDER / f"{name}.png", sample.image, optimize=True)
    iio.imwrite(FOLDER / f"{name}_truth.png", sample.truth, optimize=True)
    save_recipe(sample.recipe, FOLDER / f"{name}.toml", overwrite=True)
