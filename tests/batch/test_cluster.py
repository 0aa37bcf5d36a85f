"""Real worker processes, on loopback."""

import os
import shutil
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import psutil
import pytest
import tifffile
import torch
from distributed import Client, LocalCluster, get_worker
from simulated import bell, blocks, blurred

from napari_delad import BatchSettings, InputError, Recipe, run_batch
from napari_delad.batch import cluster
from napari_delad.cli import main
from napari_delad.io.images import read_image
from napari_delad.pipeline import device_check

pytestmark = pytest.mark.usefixtures("folder")


def same_images(first, second):
    names = sorted(path.name for path in Path(first).iterdir())
    assert names == sorted(path.name for path in Path(second).iterdir())
    for name in filter(lambda name: ".ome." in name, names):
        ours, theirs = (read_image(Path(folder, name)) for folder in (first, second))
        np.testing.assert_allclose(ours.pixels, theirs.pixels, atol=0.01)
        assert ours.header == theirs.header


def test_a_local_cluster_stays_on_loopback_and_survives_a_killed_worker():
    for number in range(20):
        shutil.copy("in/f1.tif", f"in/g{number}.tif")
    recipe = Recipe().changed(psf_file=str(Path("psf.tif").absolute()), method="fast")
    list(run_batch(["in"], "alone", recipe))
    others, statuses = set(psutil.Process().children(recursive=True)), []
    with closing(run_batch(["in"], "out", recipe, BatchSettings(workers=2))) as batch:
        for outcome in (progress.outcome for progress in batch if progress.outcome):
            if not statuses:
                started = set(psutil.Process().children(recursive=True)) - others
                workers = [child for child in started if child.net_connections()]
                sockets = [
                    s for each in (psutil.Process(), *workers) for s in each.net_connections()
                ]
                assert len(workers) == 2 and {s.laddr.ip for s in sockets} == {"127.0.0.1"}
                workers[0].kill()
            statuses.append(outcome.status)
    assert statuses == ["done"] * 24
    same_images("alone", "out")


def test_the_tiles_of_one_image_are_shared_out_by_a_given_scheduler():
    tifffile.imwrite("wide.tif", blurred(blocks((2, 300, 500)), bell((7, 7), 1.2)))
    run = ["run", "wide.tif", "--psf", "psf.tif", "--method", "fast", "--memory-gb", "0.012"]
    for folder in ("alone", "out"):
        Path(folder).mkdir()
    assert main([*run, "-o", "alone"]) == 0
    with cluster.local_cluster(2) as running:
        assert main([*run, "-o", "out", "--scheduler", running.scheduler_address]) == 0
        assert running.scheduler.n_tasks > 4
    same_images("alone", "out")


def test_a_cluster_sets_its_workers_threads_and_leaves_the_environment_to_the_caller(monkeypatch):
    monkeypatch.setattr(cluster, "allowed_cores", lambda: 3)
    for name in (*cluster.THREAD_VARIABLES, "PYTHONHASHSEED"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("DELAD_CHANGED", "before")
    monkeypatch.setenv("DELAD_REMOVED", "before")
    before = dict(os.environ)
    with cluster.local_cluster(1) as running, Client(running, set_as_default=False) as client:
        assert client.submit(os.getenv, "OPENBLAS_NUM_THREADS").result() == "3"
        assert dict(os.environ) == before
        for name in ("DELAD_CHANGED", "DELAD_ADDED", "OMP_NUM_THREADS"):
            monkeypatch.setenv(name, "7")
        monkeypatch.delenv("DELAD_REMOVED")
        meanwhile = dict(os.environ)
    assert dict(os.environ) == meanwhile


def test_local_workers_take_the_gpus_in_turn():
    with (
        cluster.local_cluster(2, ["3", "GPU-f0"]) as running,
        Client(running, set_as_default=False) as client,
    ):
        assert sorted(client.run(os.getenv, "CUDA_VISIBLE_DEVICES").values()) == ["3", "GPU-f0"]


@pytest.mark.skipif(torch.cuda.is_available(), reason="it needs a machine without CUDA")
@pytest.mark.parametrize("source", ["in", "in/f1.tif"])
def test_the_workers_of_a_scheduler_decide_on_the_device(monkeypatch, source):
    """The workers are threads here, and only they are told that the device is there."""
    recipe = Recipe().changed(sigma_px=1.2, device="cuda", method="rl")
    choose, on_workers = device_check.choose_device, []

    def as_on_a_gpu_node(name):
        with suppress(ValueError):
            on_workers.append((get_worker().name, name))
            return torch.device("cpu")
        return choose(name)

    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        processes=False,
        protocol="tcp",
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
    ) as running:
        options = BatchSettings(scheduler=running.scheduler_address, fit="once")
        outcomes = [p.outcome for p in run_batch([source], "out/", recipe, options) if p.outcome]
        assert outcomes and all("no cuda device" in each.message for each in outcomes)
        monkeypatch.setattr(device_check, "choose_device", as_on_a_gpu_node)
        outcomes = [p.outcome for p in run_batch([source], "out/", recipe, options) if p.outcome]
    assert {each.status for each in outcomes} == {"done"}
    assert {name for _, name in on_workers} == {"cuda"}
    with pytest.raises(InputError, match="no cuda device"):
        list(run_batch([source], "here/", recipe))


def test_a_scheduler_that_is_gone_is_named(monkeypatch, capsys):
    monkeypatch.setattr(cluster, "CONNECT_S", 0.5)
    with cluster.local_cluster(0) as running:
        address = running.scheduler_address
    assert main(["run", "in", "-o", "out", "--psf", "psf.tif", "--scheduler", address]) == 2
    assert f"No dask scheduler answers at {address}" in capsys.readouterr().err
