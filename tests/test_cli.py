import numpy as np
import pytest
import tifffile
from simulated import bell, blocks, blurred

from napari_delad import deconvolve
from napari_delad.cli import main
from napari_delad.io.images import read_image

PSF = bell((7, 7), 1.2)
IMAGE = blurred(blocks((40, 40)), PSF)
RUN = ["run", "--psf", "psf.tif", "--method", "fast"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, pixels in {"psf.tif": PSF, "a.tif": IMAGE, "=b é.tif": 2 * IMAGE}.items():
        tifffile.imwrite(name, pixels)


def test_one_file_is_restored_and_carries_its_recipe():
    assert main([*RUN, "a.tif", "-o", "out.tif", "--strength", "2"]) == 0
    pixels, header = read_image("out.tif")
    np.testing.assert_array_equal(pixels, deconvolve(IMAGE, PSF, method="fast", strength=2).image)
    np.testing.assert_array_equal(pixels, deconvolve(IMAGE, recipe=header.recipe).image)


def test_a_damaged_file_is_reported_and_the_rest_are_done(tmp_path, capsys):
    (tmp_path / "cut.tif").write_bytes((tmp_path / "a.tif").read_bytes()[:500])
    assert main([*RUN, "a.tif", "cut.tif", "=b é.tif", "-o", "out"]) == 1
    assert "cut.tif" in capsys.readouterr().err
    assert {path.name for path in (tmp_path / "out").glob("*.tif")} == {"a.ome.tif", "=b é.ome.tif"}


@pytest.mark.parametrize(
    "output", [["a.tif", "--overwrite"], ["psf.tif", "--overwrite"], ["=b é.tif"]]
)
def test_no_file_is_lost(tmp_path, output):
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main([*RUN, "a.tif", "-o", *output]) != 0
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_bad_setting_is_named(capsys):
    assert main([*RUN, "a.tif", "-o", "out.tif", "--wavelength-nm", "0.52"]) == 2
    assert "micrometres" in capsys.readouterr().err
