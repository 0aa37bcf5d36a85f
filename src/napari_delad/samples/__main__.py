"""Write the shipped samples from their seeds."""

from PIL import Image

from napari_delad.io.recipes import save_recipe
from napari_delad.samples import FOLDER
from napari_delad.samples.fluorescence import simulate_fluorescence
from napari_delad.samples.plankton import simulate_plankton

for name, sample in {
    "plankton": simulate_plankton(seed=1),
    "fluorescence": simulate_fluorescence(seed=1),
}.items():
    Image.fromarray(sample.image).save(FOLDER / f"{name}.png", optimize=True)
    Image.fromarray(sample.truth).save(FOLDER / f"{name}_truth.png", optimize=True)
    save_recipe(sample.recipe, FOLDER / f"{name}.toml", overwrite=True)
