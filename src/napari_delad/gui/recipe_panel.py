"""Save, load and copy the settings."""

from contextlib import suppress
from pathlib import Path

from qtpy.QtWidgets import QApplication, QFileDialog

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.controls import button, column, row
from napari_delad.gui.dock import Dock
from napari_delad.gui.headers import header_of
from napari_delad.io.images import open_image
from napari_delad.io.recipes import (
    as_command,
    as_python,
    load_recipe,
    recipe_from_toml,
    save_recipe,
)
from napari_delad.pipeline.resolve import Resolver
from napari_delad.settings.recipe import CHOSEN, Recipe

LONGEST_COMMAND = 8000  # what Windows' command prompt takes


class RecipePanel:
    def __init__(self, dock: Dock) -> None:
        self._dock, self._bench = dock, dock.bench
        self.widget = column(
            row(
                button("Save…", "Save these settings as a TOML recipe.", self.save),
                button("Load…", "Take the settings from a TOML recipe.", self.load),
                button("From layer", "Take the settings of the selected result.", self.from_layer),
            ),
            row(
                button("Copy as Python", "Copy code that does what Run does.", self.copy_python),
                button("Copy as command", "Copy a `delad run` line for this.", self.copy_command),
            ),
        )

    def save(self) -> Path | None:
        with self._dock.reporting():
            recipe = self._recipe()
            name, _ = QFileDialog.getSaveFileName(
                self._dock.native, "Save the recipe", "recipe.toml", "*.toml"
            )
            if name:
                save_recipe(recipe, name, overwrite=True)  # the dialog has asked
                self._dock.message.say(f"Saved {Path(name).name}.")
                return Path(name)
        return None

    def load(self) -> None:
        name, _ = QFileDialog.getOpenFileName(self._dock.native, "Load a recipe", "", "*.toml")
        with self._dock.reporting():
            if name:
                self._bench.load(load_recipe(name))
                self._dock.message.say(f"Loaded {Path(name).name}.")

    def from_layer(self) -> None:
        viewer = self._dock.viewer
        with self._dock.reporting():
            layer = viewer.layers.selection.active
            recipe = None
            if layer in layers.images(viewer, None, "result"):
                text = layer.metadata.get(layers.RECIPE)
                recipe = recipe_from_toml(text) if text else header_of(layer).recipe
            if recipe is None:
                raise InputError("Select a result in the layer list first.")
            self._bench.load(recipe)
            self._dock.message.say(f"Took the settings of {layer.name}.")

    def copy_python(self) -> None:
        with self._dock.reporting():
            self._copy(as_python(self._beside_the_file(), self._source_file()))

    def copy_command(self) -> None:
        with self._dock.reporting():
            recipe, source = self._beside_the_file(), self._source_file()
            if source is None:
                raise InputError("A command needs the image in a file. Save it and open it again.")
            output = f"{Path(source).stem}_deconvolved.ome.tif"
            command = as_command(recipe, source, output)
            if len(command) > LONGEST_COMMAND:
                if (saved := self.save()) is None:
                    return
                command = as_command(recipe, source, output, str(saved))
            self._copy(command)

    def _recipe(self) -> Recipe:
        return self._bench.order(needs_image=False).recipe()

    def _beside_the_file(self) -> Recipe:
        """The recipe without what the image's file states, which code would give as if typed."""
        recipe, file = self._recipe(), self._source_file()
        if file is not None:
            with suppress(InputError):  # another plugin's format
                pixels, header = open_image(file)
                brief = recipe.only(*CHOSEN, "fitted")
                if Resolver(brief, pixels.shape, header, own=True).resolved().recipe == recipe:
                    return brief
        return recipe

    def _source_file(self) -> str | None:
        image = self._bench.image
        return None if image is None else layers.file_of(image)

    def _copy(self, text: str) -> None:
        QApplication.clipboard().setText(text)
        self._dock.message.say("Copied to the clipboard.")
