"""Restore files one after another, while the next is read and the last is written."""

import shutil
from collections.abc import Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import chain, pairwise
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

from napari_delad.batch.plan import Task
from napari_delad.batch.report import Outcome
from napari_delad.batch.resume import header_of_output
from napari_delad.batch.series import ImageCache
from napari_delad.events import Result
from napari_delad.io.atomic import BusyError, locked, make_folder, remove_leftovers, scratch_path
from napari_delad.io.header import Header
from napari_delad.io.images import publish, write_image
from napari_delad.pipeline.checks import Excerpt
from napari_delad.pipeline.dataset import Dataset
from napari_delad.pipeline.frames import IN_MEMORY_PIXELS
from napari_delad.pipeline.outputs import (
    JOURNAL,
    DiskStore,
    MemoryStore,
    Store,
    has_finished_parts,
    result_header,
)
from napari_delad.pipeline.resolve import Resolved
from napari_delad.pipeline.run import run
from napari_delad.pipeline.solve import Pool
from napari_delad.settings.recipe import Recipe

if TYPE_CHECKING:  # a batch that measures nothing does not wait for pandas
    from napari_delad.batch.objects import ObjectRecords

T = TypeVar("T")


def restore_files(
    tasks: Iterable[Task], recipe: Recipe, pool: Pool | None, records: "ObjectRecords | None"
) -> Generator[tuple[Task, float] | Outcome, None, None]:
    """Yield the progress of the current task, from 0 to 1, and the outcome of each.

    With a `pool`, its workers solve the tiles. An output is locked until it has been written.
    With `records`, its objects are then measured.
    An output that another batch is writing goes last.
    """
    by_target, busy = {task.target: task for task in tasks}, []
    with closing(_restore_files(by_target.values(), recipe, pool, records)) as reports:
        for report in reports:
            if isinstance(report, Outcome) and report.busy:
                busy.append(by_target[report.target])
            else:
                yield report
    # By now the other batch has probably finished them.
    yield from _restore_files(busy, recipe, pool, records)


def _restore_files(
    tasks: Iterable[Task], recipe: Recipe, pool: Pool | None, records: "ObjectRecords | None"
) -> Generator[tuple[Task, float] | Outcome, None, None]:
    cache = ImageCache(recipe, lazy=pool is not None)
    with ExitStack() as lock, ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer:
        opened = ((task, reader.submit(_prepare, task, cache)) for task in tasks)
        writing: list[Future[Outcome]] = []  # at most one
        for task, prepared in _one_ahead(opened):
            began = perf_counter()
            try:
                dataset, resolved, store, header = prepared.result()
                lock.enter_context(locked(task.target))
                if task.is_done(header_of_output(task.target)):  # by another batch, meanwhile
                    lock.close()
                    yield from _wait_for(writing)
                    yield _measured(Outcome(task.source.path, task.target, "kept"), task, records)
                    continue
                if not task.overwrite and task.target.exists():
                    raise BusyError(f"{task.target} already exists: another run has just made it.")
                steps = run(
                    dataset,
                    resolved,
                    store=store,
                    calibration=task.calibration,
                    pool=pool,
                    budget=task.budget,
                )
                for step in steps:
                    yield task, step.progress
                    if writing and writing[0].done():
                        yield writing.pop().result()
                assert step.snapshot is not None
                result = step.snapshot()
            except Exception as error:
                lock.close()
                yield _failure(task, error)
                continue
            yield from _wait_for(writing)
            written = writer.submit(_write, task, store, result, header, began, lock.pop_all())
            pixels = () if isinstance(store, DiskStore) else (dataset.image, result.image)
            writing.append(writer.submit(_then_measured, written, task, records, *pixels))
            if isinstance(store, DiskStore):  # copying it must not share memory with the next run
                yield from _wait_for(writing)
        yield from _wait_for(writing)


def measure_files(
    tasks: Iterable[Task], records: "ObjectRecords"
) -> Generator[Outcome, None, None]:
    """Measure the objects of outputs that an earlier run has made."""
    for task in tasks:
        yield _measured(Outcome(task.source.path, task.target, "kept"), task, records)


def measure_on_worker(tasks: Sequence[Task], records: "ObjectRecords") -> list[Outcome]:
    return list(measure_files(tasks, records))


def restore_on_worker(tasks: Sequence[Task], records: "ObjectRecords | None") -> list[Outcome]:
    """Restore some files, skipping any that a worker finished before it was killed."""
    done = [task for task in tasks if task.is_done(header_of_output(task.target))]
    rest = (task for task in tasks if task not in done)
    reports = restore_files(rest, tasks[0].group.recipe, None, records)
    return [
        *(
            _measured(Outcome(task.source.path, task.target, "done"), task, records)
            for task in done
        ),
        *(report for report in reports if isinstance(report, Outcome)),
    ]


def _measured(
    outcome: Outcome, task: Task, records: "ObjectRecords | None", *pixels: Any
) -> Outcome:
    """Record the objects of a finished output, if that is asked for. It fails if they cannot be."""
    if records is None or outcome.status == "failed":
        return outcome
    began = perf_counter()
    try:
        records.measure(task, *pixels)
    except Exception as error:
        failed = task.failure(error)
        return failed._replace(message=f"It is restored, but not measured. {failed.message}")
    return outcome._replace(seconds=outcome.seconds + perf_counter() - began)


def _then_measured(
    written: Future[Outcome], task: Task, records: "ObjectRecords | None", *pixels: Any
) -> Outcome:
    return _measured(written.result(), task, records, *pixels)


def _failure(task: Task, error: Exception) -> Outcome:
    """Report a failure under the output's own name, and remove a partial output that is empty."""
    outcome = task.failure(error)
    partial = scratch_path(task.target, task.stamp)
    if (partial / JOURNAL).exists() and not has_finished_parts(partial):
        remove_leftovers({task.target: ""})
    return outcome._replace(message=outcome.message.replace(str(partial), str(task.target)))


def _one_ahead(items: Iterator[T]) -> Iterator[T]:
    """Yield each item only after asking for the next, so that work on that one has begun."""
    return (item for item, _ in pairwise(chain(items, [None])) if item is not None)


def _wait_for(writing: list[Future[Outcome]]) -> Iterator[Outcome]:
    while writing:
        yield writing.pop().result()


def _prepare(task: Task, cache: ImageCache) -> tuple[Dataset, Resolved, Store, Header]:
    """Open an image and choose where its result goes: into memory, or a hidden OME-Zarr."""
    make_folder(task.target.parent)
    group = task.group
    dataset, header = cache.dataset(task.source, task.neighbours, group.recipe)
    header = replace(header, stamp=task.stamp)
    resolved = Resolved(group.recipe, group.notes).with_pixels(Excerpt(dataset.image), header)
    if dataset.image.size > IN_MEMORY_PIXELS:
        store = DiskStore(scratch_path(task.target, task.stamp), header, group.dtype)
        return dataset, resolved, store, header
    if task.calibration is not None and not cache.lazy:
        dataset = task.calibration.applied_to(dataset)
        dataset.prefetch()
    return dataset, resolved, MemoryStore(False, group.dtype), header


def _write(
    task: Task, store: Store, result: Result, header: Header, began: float, lock: ExitStack
) -> Outcome:
    """Put a finished result under its output name, and release the lock on that."""
    target = task.target
    try:
        if isinstance(store, DiskStore) and target.suffix.lower() == ".zarr":
            publish(store.path, target, task.overwrite)
            (target / JOURNAL).unlink()
        else:
            header = result_header(header, result.recipe, result.image.shape)
            write_image(result.image, target, header, task.overwrite)
            if isinstance(store, DiskStore):
                shutil.rmtree(store.path, ignore_errors=True)
    except Exception as error:
        return _failure(task, error)
    finally:
        lock.close()
    notes = " ".join([*result.notes, *store.rounding.notes()])
    return Outcome(task.source.path, target, "done", perf_counter() - began, notes)
