"""Batches on shared machines, beside each other, and on Windows, whose refusals are simulated."""

import csv
import os
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
import torch

from napari_delad import InputError, Recipe, device, run_batch
from napari_delad.batch import cluster, paths
from napari_delad.io import recipes

RECIPE = Recipe().changed(sigma_px=1.2, method="rl", rl_iterations=2)
GIB = 2**30


def rows():
    with Path("out/delad-results.csv").open(encoding="utf-8-sig", newline="") as file:
        return sorted((Path(row["input"]).stem, row["status"]) for row in csv.DictReader(file))


def statuses(batch):
    return sorted(progress.outcome.status for progress in batch if progress.outcome)


def until_it_works(batch):
    next(progress for progress in batch if 0 < progress.progress < 1)
    return batch


def test_two_batches_of_other_files_keep_each_others_rows(folder):
    first = until_it_works(run_batch(["in/f1.tif", "in/f2.tif"], "out", RECIPE))
    list(run_batch(["in/f10.tif"], "out", RECIPE))
    list(first)
    assert rows() == [("f1", "done"), ("f10", "done"), ("f2", "done")]


@pytest.mark.parametrize("iterations", [2, 3])
def test_two_batches_of_the_same_files_call_no_good_output_failed(folder, iterations):
    first = until_it_works(run_batch(["in/f*.tif"], "out", RECIPE))
    second = run_batch(["in/f*.tif"], "out", RECIPE.changed(rl_iterations=iterations))
    assert statuses(second) == ["done", "done", "failed"]
    assert statuses(first) == ["done", *["kept" if iterations == 2 else "failed"] * 2]
    assert rows() == [("f1", "done"), ("f10", "done"), ("f2", "done")]


def test_an_output_that_another_batch_is_writing_is_left_until_last(folder):
    first = until_it_works(run_batch(["in/f1.tif"], "out", RECIPE))
    second = until_it_works(run_batch(["in/f*.tif"], "out", RECIPE))
    list(first)
    assert statuses(second) == ["done", "done", "kept"]


def test_a_table_that_excel_holds_open_stops_nothing(folder, monkeypatch):
    list(run_batch(["in/f1.tif"], "out", RECIPE))
    opened, replaced = Path.open, Path.replace

    def refuse(path):
        if Path(path).name == "delad-results.csv":
            raise PermissionError(13, "Permission denied")

    with monkeypatch.context() as excel:
        excel.setattr(Path, "replace", lambda old, new: refuse(new) or replaced(old, new))
        excel.setattr(
            Path,
            "open",
            lambda path, mode="r", **more: (
                ("r" not in mode and refuse(path)) or opened(path, mode, **more)
            ),
        )
        reports = list(run_batch(["in/f2.tif"], "out", RECIPE))
    assert statuses(reports) == ["done"] and rows() == [("f1", "done")]
    assert any("delad-results-new.csv" in report.phase for report in reports)
    list(run_batch(["in/f1.tif"], "out", RECIPE))
    assert rows() == [("f1", "done"), ("f2", "done")]
    assert not Path("out/delad-results-new.csv").exists()


def test_a_drive_that_is_not_connected_is_named(folder, monkeypatch):
    monkeypatch.setattr(paths.os.path, "isdir", lambda path: False)
    with pytest.raises(InputError, match="not connected"):
        list(run_batch(["in"], "out", RECIPE))


def test_a_copied_command_is_quoted_for_windows(monkeypatch):
    monkeypatch.setattr(recipes, "os", SimpleNamespace(name="nt"))
    line = recipes.as_command(Recipe(), r"D:\R&D\a(1).tif", "D:\\my out\\", r"D:\plain\a.toml")
    assert line == r'delad run "D:\R&D\a(1).tif" -o "D:\my out\\" --recipe D:\plain\a.toml'


@pytest.fixture
def node(tmp_path, monkeypatch):
    """A machine of 64 cores and 256 GiB, of which this process may run on 32."""
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(32), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=256 * GIB))
    monkeypatch.setattr(device, "CGROUPS", tmp_path)
    monkeypatch.setattr(device, "OWN_CGROUPS", tmp_path / "own")
    for name in [name for name in os.environ if name.startswith("SLURM_")]:
        monkeypatch.delenv(name)
    return tmp_path


VERSION_2 = {
    "own": "0::/job/step",
    "job/memory.max": 8 * GIB,
    "job/cpu.max": "350000 100000",
    "job/step/memory.max": "max",
    "job/step/cpu.max": "max 100000",
}
VERSION_1 = {
    "own": "5:memory:/slurm/job\n3:cpu,cpuacct:/slurm/job\n1:name=systemd:/",
    "memory/memory.limit_in_bytes": 2**63 - 4096,
    "memory/slurm/job/memory.limit_in_bytes": 8 * GIB,
    "cpu,cpuacct/cpu.cfs_quota_us": -1,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
    "cpu,cpuacct/slurm/job/cpu.cfs_quota_us": 400000,
    "cpu,cpuacct/slurm/job/cpu.cfs_period_us": 100000,
}


@pytest.mark.parametrize(
    ("files", "slurm", "cores", "gib"),
    [
        ({}, {}, 32, 256),
        (VERSION_2, {}, 4, 8),
        (VERSION_1, {}, 4, 8),
        ({}, {"CPUS_PER_TASK": "4", "MEM_PER_NODE": "8192"}, 4, 8),
        ({}, {"CPUS_ON_NODE": "4", "MEM_PER_CPU": "2048", "MEM_PER_NODE": "0"}, 4, 8),
    ],
)
def test_the_allowed_cores_and_memory(node, monkeypatch, files, slurm, cores, gib):
    for name, text in files.items():
        (node / name).parent.mkdir(parents=True, exist_ok=True)
        (node / name).write_text(f"{text}\n")
    for name, value in slurm.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert (device.allowed_cores(), device.default_budget()) == (cores, gib * GIB / 2)


def test_workers_share_each_gpus_memory(node, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    gpu = SimpleNamespace(total_memory=10 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: gpu)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,7")
    assert (device.gpus_for("auto"), device.gpus_for("cpu")) == (["5", "7"], [])
    budgets = [cluster.local_budget(workers, 2) / GIB for workers in (1, 2, 3, 8)]
    assert budgets == pytest.approx([8, 8, 4, 2])
    assert cluster.local_budget(8, 0) == 16 * GIB
