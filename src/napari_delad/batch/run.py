"""A whole batch as one stream of reports, in this process or on a cluster."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import islice
from pathlib import Path
from time import perf_counter, sleep

from napari_delad.batch.cluster import connected
from napari_delad.batch.conveyor import Order, restore_files, restore_on_worker
from napari_delad.batch.plan import UNFINISHED, Entry, Group, Plan
from napari_delad.batch.report import Outcome, Progress, Table, failure
from napari_delad.batch.series import PHASE, Series
from napari_delad.errors import InputError, WriteError
from napari_delad.io.files import make_folder, remove_leftovers
from napari_delad.pipeline.calibration import Calibration
from napari_delad.pipeline.pool import PULSE_S, Pool
from napari_delad.pipeline.relay import relayed
from napari_delad.settings.batch import BatchSettings
from napari_delad.settings.recipe import Recipe

MOST_FAILED_WRITES = 10  # in a row; after that, going on would only waste the work
LONGEST_RUN = 32  # of files for one worker, which share their neighbours, PSF and buffers
KILLED = "Each worker that took it was killed. If memory ran out, lower workers or memory_gb."
Report = tuple[Order, float] | Outcome | None


def run_batch(
    inputs: Sequence[str | Path],
    output: str | Path,
    recipe: Recipe,
    options: BatchSettings | None = None,
    *,
    overwrite_name: str = "--overwrite",
) -> Generator[Progress, None, None]:
    """Restore files, folders or patterns into `output`. Close the generator to stop.

    What each file says of itself fills in what the recipe leaves open. Raises `InputError` if
    nothing can start; a bad file is only an outcome. `overwrite_name` is what messages call the
    option to overwrite.
    """
    options = options or BatchSettings()
    plan = Plan(inputs, output, recipe, options, overwrite_name)
    yield from (Progress("Looking at the files", 0) for _ in plan.look())
    yield from (Progress(warning, 0) for warning in plan.warnings())
    with ExitStack() as stack:
        table = None
        if plan.folder is not None:
            make_folder(plan.folder)
            table = stack.enter_context(closing(Table(plan.folder)))
            with suppress(OSError):  # if it is there, its time stays; a full disk shows later
                (plan.folder / UNFINISHED).touch(exist_ok=False)
        unwritten, complete = 0, True
        for progress in stack.enter_context(closing(_carry_out(plan, recipe, options))):
            if (outcome := progress.outcome) is not None:
                unwritten = unwritten + 1 if outcome.unwritable else 0
                complete &= not outcome.unwritable
                if table is not None:
                    table.add(outcome)
            yield progress
            if unwritten == MOST_FAILED_WRITES:
                raise WriteError(
                    f"{unwritten} outputs in a row could not be written. Make room, and run the "
                    "same again to go on."
                )
        if plan.folder is not None and complete:
            (plan.folder / UNFINISHED).unlink(missing_ok=True)


def _carry_out(
    plan: Plan, recipe: Recipe, options: BatchSettings
) -> Generator[Progress, None, None]:
    yield from (Progress("Looking at the files", 0, outcome=each) for each in plan.settled)
    series = {group: Series(group) for group in dict.fromkeys(e.group for e in plan.pending)}
    calibrations: dict[Group, Calibration | None] = {}
    pending = plan.pending
    for group, each in series.items():
        if group.fit_once and len(group.sources) > 1 and plan.folder is not None:
            try:
                search = each.calibration(plan.folder)
                calibrations[group] = yield from relayed(search, lambda _: Progress(PHASE, 0))
            except InputError as error:
                for entry in filter(lambda entry: entry.group is group, pending):
                    yield Progress(
                        PHASE, 0, outcome=failure(entry.source.path, entry.target, error)
                    )
                pending = [entry for entry in pending if entry.group is not group]
    stamps = {entry.target: entry.stamp for entry in pending}
    remove_leftovers(stamps | {each.target: "" for each in plan.settled if each.status == "kept"})
    if not pending:
        yield Progress("Done", 1, 0)
        return

    with connected(options) as pool:
        while pool is not None and not pool.size():
            yield Progress("Waiting for workers", 0)
            sleep(PULSE_S)
        since = plan.since()
        budget = None if pool is None else pool.budget()

        def order(entry: Entry) -> Order:
            source, target, stamp, group = entry
            return Order(
                source,
                target,
                stamp,
                options.overwrite,
                group.dtype,
                group.recipe,
                group.notes,
                series[group].neighbours(source),
                calibrations.get(group),
                since,
                budget,
            )

        reports: Generator[Report, None, None]
        if pool is None or len(pending) < max(pool.size(), 2):
            reports = restore_files(map(order, pending), recipe, pool)
        else:
            reports = _on_workers(map(order, pending), len(pending), pool)
        with closing(reports):
            yield from _timed(reports, {entry.target: entry.group.pixels for entry in pending})
    if pool is not None:
        remove_leftovers(stamps)  # of a worker that was killed
    yield Progress("Done", 1, 0)


def _on_workers(orders: Iterator[Order], count: int, pool: Pool) -> Generator[Report, None, None]:
    def runs() -> Iterator[tuple[list[Order]]]:
        """Shorter towards the end, so that all workers finish together."""
        left = count
        while left:
            length = min(-(-left // (3 * max(pool.size(), 1))), LONGEST_RUN)
            left -= length
            yield (list(islice(orders, length)),)

    for finished in pool.as_finished(restore_on_worker, runs()):
        if finished is None:
            yield None
        elif (error := finished[1].exception()) is None:
            yield from finished[1].result()
        else:
            if type(error).__name__ == "KilledWorker":
                error = InputError(KILLED)
            yield from (failure(each.source.path, each.target, error) for each in finished[0][0])


def _timed(reports: Iterator[Report], sizes: dict[Path, int]) -> Iterator[Progress]:
    """The time left is from the pace of this run, so what an earlier one did does not count."""
    total, count, ended = sum(sizes.values()), len(sizes), 0
    began, done, skipped = perf_counter(), 0.0, 0.0
    shares: dict[Path, float] = {}
    for report in reports:
        outcome = report if isinstance(report, Outcome) else None
        if outcome is not None:
            ended += 1
            rest = sizes[outcome.target] * (1 - shares.pop(outcome.target, 0))
            done, skipped = done + rest, skipped + rest * (outcome.status == "failed")
        elif report is not None and not isinstance(report, Outcome):
            target, share = report[0].target, report[1]
            gained = sizes[target] * (share - shares.get(target, 0))
            done, skipped = done + gained, skipped + gained * (not shares.get(target))
            shares[target] = share
        pace = (done - skipped) / (perf_counter() - began)
        left = max(total - done, 0) / pace if pace > 0 else None
        yield Progress(f"{ended:,} of {count:,} images", min(done / total, 1), left, outcome)
