"""The Judge dock: compare a result with its input, and weigh the evidence on it."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np
from napari import Viewer
from napari.layers import Image

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.compare import Compare
from napari_delad.gui.controls import AFTER, BEFORE, Menu, button, row, wrapped
from napari_delad.gui.dock import Dock
from napari_delad.gui.parts import part_on_show, spans
from napari_delad.gui.plots import Curves
from napari_delad.gui.profile_line import ProfileLine
from napari_delad.gui.slot import Slot
from napari_delad.gui.workers import Lane
from napari_delad.image import as_array

if TYPE_CHECKING:
    from napari_delad.measure.diagnostics import Judgement


class JudgeDock(Dock):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self._result: Image | None = None
        self._truth: Image | None = None
        self._residual_name = ""
        self._residual_place: dict[str, Any] = {}
        self.judgement: Judgement | None = None
        self.residual = Slot(self.viewer)
        self.lane: Lane[Judgement] = Lane(self._show, self.message.complain)
        self.compare = Compare(self, self._pair)
        results = Menu(
            "Result",
            "The result to look into.",
            lambda: self.layer_options("result"),
            self._chosen_result,
            self._choose_result,
        )
        self.truths = Menu(
            "Truth",
            "A sharp image of the same scene, if there is one, for PSNR and SSIM.",
            lambda: [("None", "none"), *self.layer_options(None)],
            lambda: "none" if self._truth is None else self._truth,
            self._choose_truth,
        )
        self.judge_button = button("Judge", "Measure the frame on show.", self.judge)
        self.residual_button = button(
            "Residual", "Add what the result leaves unexplained as a layer.", self._add_residual
        )
        self.residual_button.enabled = False
        self.profile = ProfileLine(self, self._pair)
        self.spectrum = Curves("Power at each fineness of detail.", "cycles per pixel", 150, True)
        self.keep_fresh(self._let_go, results.reset_choices, self.truths.reset_choices)
        self.on_close(self.lane.close)
        self.lay_out(
            results.with_label(),
            self.truths.with_label(),
            self.compare.widget,
            row(self.judge_button, self.residual_button, self.profile.button),
            self.message,
            wrapped(self.profile.curves),
            wrapped(self.spectrum),
        )

    def _let_go(self) -> None:
        """Forget deleted layers, which hands their memory back."""
        self._result, self._truth = (
            layer if layer in self.viewer.layers else None for layer in (self._result, self._truth)
        )

    def _chosen_result(self) -> Image | None:
        results = layers.images(self.viewer, "result")
        return self._result if self._result in results else next(reversed(results), None)

    def _choose_result(self, layer: Image) -> None:
        self.compare.end()
        self._result = layer
        self.judge()

    def _choose_truth(self, choice: Any) -> None:
        self._truth = None if isinstance(choice, str) else choice
        self.judge()

    def _pair(self) -> tuple[Image, Image]:
        result = self._chosen_result()
        if result is None or layers.SOURCE not in result.metadata:
            raise InputError("There is no finished result yet. Run the Deconvolve dock first.")
        for layer in self.viewer.layers:
            if str(layer.unique_id) == result.metadata[layers.SOURCE]:
                return layer, result
        raise InputError("The image that this result came from is no longer open.")

    def judge(self) -> None:
        with self.reporting():
            source, result = self._pair()
            recipe, psf = result.metadata[layers.HEADER].recipe, result.metadata[layers.PSF]
            if recipe is None:
                raise InputError("This result is unfinished: some frames are not restored yet.")
            data, restored = layers.full_data(source), layers.full_data(result)
            truth = None if self._truth is None else layers.full_data(self._truth)
            for what, other in (("result", restored), ("truth", truth)):
                if other is not None and other.shape != data.shape:
                    raise InputError(
                        f"The {what} has shape {other.shape}, but the input has {data.shape}."
                    )
            volume = psf.ndim > 2 and recipe.stacks == "volume"
            part = part_on_show(self.viewer, source, recipe.axes, spans(recipe.flat()))
            at = part.inside(layers.position(self.viewer, source))

            def measure() -> Generator["Judgement", None, None]:
                # Imported in the worker, so that opening a dock does not wait for torch.
                from napari_delad.measure.diagnostics import judge
                from napari_delad.pipeline.scene import Scene

                scene = Scene(part.of(data), recipe)
                sharp = None if truth is None else as_array(part.of(truth), "truth")
                index = scene.stack.index_of(at)
                yield judge(scene, part.of(restored), psf, index, recipe.strength, sharp)

            start = part.frame_start(at, recipe.axes, volume)
            self._residual_name = f"{source.name} residual"
            self._residual_place = layers.placement(source, start) | {"rgb": False}
            self.residual_button.enabled = False
            self.message.say("Measuring…")
            self.lane.cancel()
            self.lane.request(measure)
            self.profile.plot()

    def _show(self, judgement: "Judgement") -> None:
        self.judgement, self.residual_button.enabled = judgement, True
        lines = [
            judgement.verdict,
            f"Residual: {judgement.residual_to_noise:.2f} times the noise",
            f"Noise gain: {judgement.noise_gain:.2f}    Flux ratio: {judgement.flux_ratio:.3f}",
        ]
        if judgement.psnr and judgement.ssim:
            lines.append("PSNR: {:.1f} → {:.1f} dB".format(*judgement.psnr))
            lines[-1] += "    SSIM: {:.3f} → {:.3f}".format(*judgement.ssim)
        self.message.say("\n".join(lines))
        cycles, before, after = judgement.spectra
        for name, colour, power in (("input", BEFORE, before), ("result", AFTER, after)):
            self.spectrum.draw(name, colour, cycles, np.where(power > 0, power, np.nan))
        if self.residual.layer is not None:
            self._add_residual()

    def _add_residual(self) -> None:
        assert self.judgement is not None
        residual = self.judgement.residual
        if residual.ndim < len(self._residual_place["scale"]):
            residual = residual[..., None]  # colour that the layer shows as an axis
        reach = 4 * float(residual.std()) or 1
        self.residual.show(
            residual,
            self._residual_name,
            **self._residual_place,
            contrast_limits=(-reach, reach),
            refit=True,
        )
