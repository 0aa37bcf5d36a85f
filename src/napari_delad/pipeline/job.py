"""One run: find the PSF, then restore each frame, as a single stream of steps."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice

import numpy as np
import torch

from napari_delad.engines import delad, fast, rl
from napari_delad.engines.blur import Blur
from napari_delad.engines.camera import photon_limited
from napari_delad.engines.device import choose_device
from napari_delad.engines.problem import Iterate, Problem
from napari_delad.events import Result, Step
from napari_delad.image import Array, StoredArray
from napari_delad.pipeline.channel import Channel, Frame
from napari_delad.pipeline.estimation import FoundPsf, find_psf
from napari_delad.pipeline.scene import Scene
from napari_delad.pipeline.stack import Index
from napari_delad.settings.methods import DeladSettings
from napari_delad.settings.recipe import Recipe

ENGINES = {"delad": delad.restore, "fast": fast.restore, "hs": fast.restore, "rl": rl.restore}
OPEN_ENDED = ("delad", "rl")
ESTIMATION_SHARE = 0.6  # of the progress bar
ALMOST_DONE = 0.999  # only the last step of a run has a progress of 1
GLIMPSE_ITERATIONS = 4


class Job:
    def __init__(self, scene: Scene, recipe: Recipe, notes: Sequence[str] = ()) -> None:
        self.scene, self.device = scene, choose_device(recipe.device)
        self.recipe = recipe.changed(axes=scene.stack.axes)
        if recipe.method == "auto" and scene.given_psf is None and recipe.psf.psf_model == "given":
            self.recipe = self.recipe.changed(method="hs")
        self._notes = [*notes, *scene.notes]
        self._stacked: list[Array] = []
        """For several frames: the whole result, and then each stage."""
        self._open_ended: Iterator[Step] | None = None

    def steps(self) -> Iterator[Step]:
        """Yield every step. The snapshot of the last is the result."""
        start = 0.0
        search = find_psf(self.scene, self.recipe, self.device, self._glimpse)
        while True:
            try:
                step = next(search)
            except StopIteration as end:
                found: FoundPsf = end.value
                break
            start = ESTIMATION_SHARE
            yield replace(step, progress=start * step.progress)
        self.recipe = self.recipe.changed(**found.settings)
        self._notes += found.notes
        if self.recipe.method == "auto":
            self.recipe = self.recipe.changed(method=self._best_method(found.psf))
        yield from self._restore(found, start)

    @property
    def can_continue(self) -> bool:
        return self._open_ended is not None

    def more(self, count: int) -> Iterator[Step]:
        """Carry a finished run on one frame further."""
        assert self._open_ended is not None
        for done, step in enumerate(islice(self._open_ended, count), 1):
            yield replace(step, progress=done / count)

    def _best_method(self, psf: Array) -> str:
        channel, recipe = self.scene.liveliest, self.recipe
        volume = len(self.scene.stack.frame_shape) == 3
        fluorescence = volume or recipe.psf.psf_model in ("gibson-lanni", "confocal")
        if fluorescence and not (
            channel.dark or recipe.sparsity or recipe.delad != DeladSettings()
        ):
            camera = channel.camera(self.scene.psf_of(channel, psf), recipe.rl.camera_offset)
            if photon_limited(camera):
                self._notes.append("Richardson-Lucy was chosen, as the image shows photon noise.")
                return "rl"
        if not volume or recipe.delad != DeladSettings():
            return "delad"
        self._notes.append("The fast solver was chosen for this volume.")
        return "fast"

    def _restore(self, found: FoundPsf, start: float) -> Iterator[Step]:
        stack, psf = self.scene.stack, found.psf
        share, done = (1 - start) / stack.count, 0
        for channel in self.scene.channels if found.blurred else ():
            own = self.scene.psf_of(channel, psf)
            kernel = torch.from_numpy(own).to(self.device)
            blur = Blur(kernel, stack.frame_shape, tight=self.recipe.method == "rl")
            problem_of = channel.problems(own, blur, self.recipe, found.doubt)
            for index in channel.frames:
                frame, before = channel.frame(index), start + share * done
                done += 1
                if frame.blank:
                    continue
                self._note_damage(frame)
                steps = self._solve(problem_of(frame), channel, index, psf)
                for step in steps:
                    if stack.count == 1 and step.progress == 1:
                        self._open_ended = steps if self.recipe.method in OPEN_ENDED else None
                        yield step
                        return
                    yield replace(step, progress=min(before + share * step.progress, ALMOST_DONE))
                    if step.progress == 1:
                        break
        images = self._stacked or [self.scene.image.astype(np.float32)]
        result = Result(images[0], psf, tuple(images[1:]), self.recipe, tuple(self._notes))
        yield Step("Done", 1, snapshot=lambda: result)

    def _solve(
        self, problem: Problem, channel: Channel, index: Index, psf: Array
    ) -> Iterator[Step]:
        stack = self.scene.stack

        def images(iterate: Iterate) -> list[Array]:
            scenes = [iterate.estimate(), *iterate.stages()]
            greys = [channel.unscaled(x[problem.blur.window], problem) for x in scenes]
            frames = [stack.coloured(grey, index) for grey in greys]
            if stack.count == 1:
                return [stack.unarranged(frame) for frame in frames]
            while len(self._stacked) < len(frames):
                self._stacked.append(self.scene.image.astype(np.float32))
            for whole, frame in zip(self._stacked, frames, strict=False):
                stack.arranged(whole)[index] = frame
            return self._stacked

        def snapshot(iterate: Iterate) -> Result:
            (image, *stages), recipe, notes = images(iterate), self.recipe, self._notes
            if stack.count > 1:
                image, stages = image.copy(), [stage.copy() for stage in stages]
                notes = [*notes, f"Unfinished: the frames after {index} are as they came in."]
            else:
                recipe = recipe.changed(**iterate.stop_here)
            return Result(image, psf, tuple(stages), recipe, tuple(notes))

        for iterate in ENGINES[self.recipe.method](problem, self.recipe):
            if stack.count > 1 and iterate.progress == 1:
                images(iterate)
            yield Step(iterate.phase, iterate.progress, iterate.loss, partial(snapshot, iterate))

    def _glimpse(self, kernel: Array) -> Result:
        """A quick restoration with a PSF that is still being estimated."""
        recipe = self.recipe.changed(
            method="fast",
            iterations=GLIMPSE_ITERATIONS,
            psf_model="given",
            psf_pixels=StoredArray(kernel),
            psf_spacing_um=None,
        )
        *_, last = Job(self.scene, recipe)._restore(FoundPsf(kernel), 0)
        assert last.snapshot is not None
        return last.snapshot()

    def _note_damage(self, frame: Frame) -> None:
        for pixels, note in (
            (frame.missing, "NaN and infinite pixels were treated as unobserved."),
            (frame.saturated, "Saturated pixels were treated as at least that bright."),
        ):
            if pixels is not None and note not in self._notes:
                self._notes.append(note)
