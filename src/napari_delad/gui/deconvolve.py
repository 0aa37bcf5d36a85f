"""The Deconvolve dock."""

from napari import Viewer

from napari_delad.gui.controls import Menu, folded
from napari_delad.gui.dock import Dock
from napari_delad.gui.forms import Form
from napari_delad.gui.preview import Preview
from napari_delad.gui.psf_chooser import OTHER, PsfChooser
from napari_delad.gui.recipe_panel import RecipePanel
from napari_delad.gui.run_panel import RunPanel
from napari_delad.settings.recipe import FIELDS, PRESETS, SECTIONS

GENERAL = ("method", "memory_gb", "background", "rolling_frames", "objects", "sparsity", "noise")
ENGINE_OF = {
    name: engine
    for engine in ("delad", "hs", "rl", "fast")
    for name in SECTIONS[engine].model_fields
}


class DeconvolveDock(Dock):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        bench = self.bench
        presets = Menu(
            "Preset",
            "Sets the PSF, background and sparsity for a kind of image.",
            lambda: [(preset.title, name) for name, preset in PRESETS.items()],
            lambda: bench.preset,
            bench.choose_preset,
        )
        self.psf = PsfChooser(self)
        self.runs = RunPanel(self)
        self.preview = Preview(self)
        self.recipes = RecipePanel(self)
        self.runs.run_button.changed.connect(self.preview.end)
        main = Form(bench, ("axes", "stacks", "strength"), self._applies)
        more = Form(bench, (*GENERAL, *ENGINE_OF, *OTHER, "device"), self._applies)
        self.keep_fresh(presets.reset_choices, main.refresh, more.refresh)
        self.lay_out(
            self.image_menu().with_label(),
            presets.with_label(),
            self.psf.row,
            self.psf.essentials.widget,
            main.widget,
            self.preview.switch,
            self.runs.widget,
            folded("More settings", "The method, background, and all else.", more.widget),
            folded("Recipe", "Save, load or copy the settings.", self.recipes.widget),
        )

    def _applies(self, name: str) -> bool:
        bench, method = self.bench, str(self.bench.values["method"])
        if name in bench.chosen() and bench.values[name] != FIELDS[name].default:
            return True  # so that it can be cleared
        if name == "axes":
            return bench.image is not None and bench.image.ndim > 2
        if name == "stacks":
            return "Z" in bench.axes
        if name == "rolling_frames":
            return bool(bench.values["background"] == "rolling")
        if name in OTHER:
            return self.psf.applies(name)
        return {
            "delad": method == "delad" or (method == "auto" and bench.has_psf),
            "hs": method == "hs" or not bench.has_psf,
            "rl": method == "rl" or (method == "auto" and bench.has_psf),
            "fast": method != "rl",
        }.get(ENGINE_OF.get(name, ""), True)
