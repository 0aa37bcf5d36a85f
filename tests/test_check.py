"""A GPU is stood in for by the CPU, with a fault put into its runs."""

from itertools import islice
from types import SimpleNamespace

import numpy as np
import pytest

from napari_delad import check, deconvolve
from napari_delad.cli import main
from napari_delad.device import choose_device
from napari_delad.pipeline import device_check
from napari_delad.pipeline.device_check import Case, smallest_case, working_device

GPU = SimpleNamespace(type="mps")


def no_kernels(decibels):
    raise RuntimeError("no kernel image is available for execution on the device\nSee the manual.")


@pytest.fixture
def gpu(monkeypatch):
    def plug_in(fault):
        def psnr(case, device):
            runs.append(device)
            return (float if device == "cpu" else fault)(on_the_cpu(case, "cpu"))

        monkeypatch.setattr(Case, "psnr", psnr)
        return runs

    def chosen(name):
        return choose_device(name) if name == "cpu" else GPU

    on_the_cpu, runs, cases = Case.psnr, [], check.cases
    for module in (device_check, check):
        monkeypatch.setattr(module, "choose_device", chosen)
    monkeypatch.setattr(check, "cases", lambda: islice(cases(), 1))
    device_check.fault_of.cache_clear()
    yield plug_in
    device_check.fault_of.cache_clear()


@pytest.mark.parametrize(
    ("fault", "words"),
    [(no_kernels, "no kernel image"), (lambda db: db - 3, "-3.00 dB"), (lambda _: np.nan, "nan")],
)
def test_auto_passes_over_a_faulty_gpu_and_says_why(gpu, fault, words, capsys):
    gpu(fault)
    image, _, settings = smallest_case()
    result = deconvolve(image, **settings)
    assert words in result.warnings[0] and "the CPU was used" in result.warnings[0]
    assert result.recipe.device == "auto"
    np.testing.assert_array_equal(result.image, deconvolve(image, device="cpu", **settings).image)
    assert working_device("mps") is GPU
    assert main(["check"]) == 1
    assert words in (said := capsys.readouterr().out) and "FAILED" in said


def test_auto_tests_a_sound_gpu_once(gpu, capsys):
    runs = gpu(lambda db: db + 0.01)
    assert working_device("auto") is working_device("auto") is GPU
    assert runs == ["mps", "cpu"]
    assert main(["check"]) == 0
    assert "agrees with the CPU" in capsys.readouterr().out
