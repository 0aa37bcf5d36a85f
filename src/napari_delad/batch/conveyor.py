"""Restore files one after another, while the next is read and the last is written."""

import shutil
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from itertools import chain, pairwise
from pathlib import Path
from time import perf_counter

from napari_delad.batch.plan import Source
from napari_delad.batch.report import Outcome, failure
from napari_delad.batch.shelf import Shelf
from napari_delad.batch.stamps import header_of_output
from napari_delad.events import Result
from napari_delad.io.files import claimed, make_folder, remove_leftovers, scratch_path
from napari_delad.io.header import Header
from napari_delad.io.images import publish, write_image
from napari_delad.pipeline.calibration import Calibration
from napari_delad.pipeline.excerpt import Excerpt
from napari_delad.pipeline.job import Job
from napari_delad.pipeline.outputs import (
    JOURNAL,
    DiskStore,
    MemoryStore,
    has_finished_parts,
    result_header,
)
from napari_delad.pipeline.pool import Pool
from napari_delad.pipeline.resolve import Resolved
from napari_delad.pipeline.survey import HELD_PIXELS
from napari_delad.settings.recipe import Recipe


@dataclass(frozen=True)
class Order:
    """All that a process needs to restore one image."""

    source: Source
    target: Path
    stamp: str
    overwrite: bool
    dtype: str
    recipe: Recipe
    notes: Sequence[str]
    neighbours: Sequence[Source]
    calibration: Calibration | None
    since: float
    """From when an output with this stamp counts as done."""
    budget: float | None
    """The bytes that the process may use, unless the recipe says."""


def restore_files(
    orders: Iterable[Order], recipe: Recipe, pool: Pool | None = None
) -> Generator[tuple[Order, float] | Outcome, None, None]:
    """Yield how far the image in hand has come, and each outcome. A `pool` takes the tiles."""
    shelf = Shelf(recipe, lazy=pool is not None)
    with ExitStack() as claim, ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        opened = ((order, reader.submit(_prepare, order, shelf)) for order in orders)
        writing: list[Future[Outcome]] = []
        for current, _ in pairwise(chain(opened, [None])):
            assert current is not None
            (order, prepared), began = current, perf_counter()
            try:
                job, header = prepared.result()
                claim.enter_context(claimed(order.target))
                for step in job.steps(_of_image(order.calibration, job), pool, order.budget):
                    yield order, step.progress
                    if writing and writing[0].done():
                        yield writing.pop().result()
                assert step.snapshot is not None
                result = step.snapshot()
            except Exception as error:
                claim.close()
                yield _failure(order, error)
                continue
            yield from _ended(writing)
            writing.append(
                writer.submit(_write, order, job, result, header, began, claim.pop_all())
            )
            if isinstance(job.store, DiskStore):  # its blocks must not share the budget with tiles
                yield from _ended(writing)
        yield from _ended(writing)


def restore_on_worker(orders: Sequence[Order]) -> list[Outcome]:
    """If the last worker to try was killed, some of these are done already."""
    done: list[Order] = []
    left: list[Order] = []
    for order in orders:
        (done if _is_done(order) else left).append(order)
    reports = restore_files(left, orders[0].recipe)
    return [
        *(Outcome(order.source.path, order.target, "done") for order in done),
        *(report for report in reports if isinstance(report, Outcome)),
    ]


def _of_image(calibration: Calibration | None, job: Job) -> Calibration | None:
    """A series' calibration, whose recipe now belongs to one of its images."""
    if calibration is None:
        return None
    return replace(calibration, recipe=calibration.recipe.of_image(job.recipe.image))


def _failure(order: Order, error: Exception) -> Outcome:
    outcome = failure(order.source.path, order.target, error)
    begun = scratch_path(order.target, order.stamp)
    if (begun / JOURNAL).exists() and not has_finished_parts(begun):
        remove_leftovers({order.target: ""})
    return outcome._replace(message=outcome.message.replace(str(begun), str(order.target)))


def _is_done(order: Order) -> bool:
    made = header_of_output(order.target).stamp == order.stamp
    return made and order.target.stat().st_mtime >= order.since


def _ended(writing: list[Future[Outcome]]) -> Iterator[Outcome]:
    while writing:
        yield writing.pop().result()


def _prepare(order: Order, shelf: Shelf) -> tuple[Job, Header]:
    make_folder(order.target.parent)
    scene, header = shelf.scene(order.source, order.neighbours, order.recipe)
    header = replace(header, stamp=order.stamp)
    resolved = Resolved(order.recipe, tuple(order.notes)).with_pixels(Excerpt(scene.image), header)
    recipe, notes = resolved.recipe, resolved.notes
    if scene.image.size > HELD_PIXELS:
        store = DiskStore(scratch_path(order.target, order.stamp), header, order.dtype)
        return Job(scene, recipe, notes, store), header
    if order.calibration is not None:
        order.calibration.apply_to(scene)
    if not shelf.lazy:
        scene.channels[0].frame(scene.channels[0].frames[0]).prepare()
    return Job(scene, recipe, notes, MemoryStore(False, order.dtype)), header


def _write(
    order: Order, job: Job, result: Result, header: Header, began: float, claim: ExitStack
) -> Outcome:
    store, target = job.store, order.target
    try:
        if isinstance(store, DiskStore) and target.suffix.lower() == ".zarr":
            publish(store.path, target, order.overwrite)
            (target / JOURNAL).unlink()
        else:
            header = result_header(header, result.recipe, result.image.shape)
            write_image(result.image, target, header, order.overwrite)
            if isinstance(store, DiskStore):
                shutil.rmtree(store.path, ignore_errors=True)
    except Exception as error:
        return _failure(order, error)
    finally:
        claim.close()
    notes = " ".join([*result.notes, *store.rounding.notes()])
    return Outcome(order.source.path, target, "done", perf_counter() - began, notes)
