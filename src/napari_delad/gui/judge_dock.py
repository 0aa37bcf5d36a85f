"""The Judge dock: compare a result with its input, and weigh the evidence on it."""

from collections.abc import Generator
from typing import TYPE_CHECKING, Any

import numpy as np
from napari import Viewer
from napari.layers import Image, Shapes

from napari_delad.errors import InputError
from napari_delad.gui import layers
from napari_delad.gui.compare import Compare
from napari_delad.gui.controls import Menu, button, row, wrapped
from napari_delad.gui.dock import Dock
from napari_delad.gui.plots import AFTER, BEFORE, Curves
from napari_delad.gui.workers import Lane
from napari_delad.image import as_array
from napari_delad.pipeline.profile import line_profile

if TYPE_CHECKING:
    from napari_delad.pipeline.judge import Judgement


class JudgeDock(Dock):
    def __init__(self, napari_viewer: Viewer) -> None:
        super().__init__(napari_viewer)
        self._result: Image | None = None
        self._truth: Image | None = None
        self._judged: Image | None = None
        self._line: Shapes | None = None
        self._offset: tuple[int, ...] = ()
        self.judgement: Judgement | None = None
        self.residual = layers.Slot(self.viewer)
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
            lambda: self._truth if self._truth in self.viewer.layers else "none",
            self._choose_truth,
        )
        self.judge_button = button("Judge", "Measure the frame on show.", self.judge)
        self.residual_button = button(
            "Residual", "Add what the result leaves unexplained as a layer.", self._add_residual
        )
        self.line_button = button(
            "Line profile", "Add a line to plot along; drag it.", self._add_line
        )
        self.residual_button.enabled = False
        self.profile = Curves("Grey levels along the line.", "pixels along the line", 150)
        self.spectrum = Curves("Power at each fineness of detail.", "cycles per pixel", 150, True)
        self.keep_fresh(results.reset_choices, self.truths.reset_choices)
        self.on_close(self.lane.close, self._drop_line)
        self.lay_out(
            results.with_label(),
            self.truths.with_label(),
            self.compare.widget,
            row(self.judge_button, self.residual_button, self.line_button),
            self.message,
            wrapped(self.profile),
            wrapped(self.spectrum),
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
            at, data, restored = (
                layers.position(self.viewer, source),
                layers.full_data(source),
                result.data,
            )
            truth = layers.full_data(self._truth) if self._truth in self.viewer.layers else None

            def measure() -> Generator["Judgement", None, None]:
                # Imported in the worker, so that opening a dock does not wait for torch.
                from napari_delad.pipeline.judge import judge
                from napari_delad.pipeline.scene import Scene

                scene, sharp = Scene(data, recipe), truth if truth is None else as_array(truth)
                yield judge(scene, restored, psf, scene.stack.index_of(at), recipe.strength, sharp)

            volume = psf.ndim > 2 and recipe.stacks == "volume"
            roles = zip(recipe.axes, at[:-2], strict=False)
            self._offset = (*(0 if volume and axis == "Z" else n for axis, n in roles), 0, 0)
            self._judged, self.residual_button.enabled = source, False
            self.message.say("Measuring…")
            self.lane.cancel()
            self.lane.request(measure)
            self._plot_profile()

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
        assert self.judgement is not None and self._judged is not None
        source, residual = self._judged, self.judgement.residual
        reach = 4 * float(residual.std()) or 1
        self.residual.show(
            residual,
            f"{source.name} residual",
            **layers.placement(source, self._offset) | {"rgb": False},
            contrast_limits=(-reach, reach),
            refit=True,
        )

    def _add_line(self) -> None:
        with self.reporting():
            source = self._pair()[0]
            if self._line not in self.viewer.layers:
                camera = self.viewer.scene.camera
                reach = np.array([0, self.viewer.canvas.size[1] / camera.zoom / 6])
                self._line = self.viewer.add_shapes(
                    [np.array([camera.center[-2:] - reach, camera.center[-2:] + reach])],
                    shape_type="line",
                    name="Line profile",
                    edge_color=BEFORE,
                    edge_width=2 / camera.zoom,
                    units=source.units[-2:],
                )
                self._line.mode = "direct"
                self._line.events.set_data.connect(self._plot_profile)
            self._plot_profile()

    def _drop_line(self) -> None:
        if self._line is not None:
            self._line.events.set_data.disconnect(self._plot_profile)

    def _plot_profile(self, *_: object) -> None:
        line = self._line
        if line is None or line not in self.viewer.layers or not line.data:
            return
        with self.reporting():
            source, result = self._pair()
            world = np.array([line.data_to_world(point)[-2:] for point in line.data[-1]])
            vertices = layers.to_pixels(self.viewer, source, world)
            for name, colour, layer in (("input", BEFORE, source), ("result", AFTER, result)):
                levels = line_profile(layers.shown_plane(self.viewer, layer), vertices)
                self.profile.draw(name, colour, np.arange(len(levels)), levels)
