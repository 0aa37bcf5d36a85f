import os
import subprocess
import sys

import numpy as np
import pytest
import tifffile
from simulated import bell, blocks, blurred

from napari_delad import deconvolve, simulate_psf
from napari_delad.cli import main
from napari_delad.io.header import Header
from napari_delad.io.images import read_image, write_image

PSF = bell((7, 7), 1.2)
IMAGE = blurred(blocks((40, 40)), PSF)
RUN = ["run", "--psf", "psf.tif", "--method", "fast"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, pixels in {"psf.tif": PSF, "a.tif": IMAGE}.items():
        tifffile.imwrite(name, pixels)


def test_one_file_is_restored_and_carries_its_recipe():
    assert main([*RUN, "a.tif", "-o", "out.tif", "--strength", "2"]) == 0
    pixels, header = read_image("out.tif")
    np.testing.assert_array_equal(pixels, deconvolve(IMAGE, PSF, method="fast", strength=2).image)
    np.testing.assert_array_equal(pixels, deconvolve(IMAGE, recipe=header.recipe).image)


def test_a_bad_setting_is_named(capsys):
    assert main([*RUN, "a.tif", "-o", "out.tif", "--wavelength-nm", "0.52"]) == 2
    assert "micrometres" in capsys.readouterr().err


def test_a_simulated_psf_is_written_with_its_voxel_size(capsys):
    optics = {"na": 1.2, "n_immersion": 1.333, "pixel_um": 0.1, "z_step_um": 0.3}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in optics.items()]
    assert main(["psf", "-o", "made.tif", "--planes", "5", *flags]) == 0
    pixels, header = read_image("made.tif")
    np.testing.assert_array_equal(pixels, simulate_psf("gibson-lanni", 5, **optics))
    assert (header.axes, header.pixel_um, header.z_step_um) == ("ZYX", 0.1, 0.3)
    assert main(["psf", "-o", "made.tif", *flags]) == 2
    capsys.readouterr()
    assert main(["info", "made.tif", "none.tif"]) == 1
    said = capsys.readouterr()
    assert "ZYX" in said.out and "0.3" in said.out and "none.tif" in said.err


def test_a_psf_comes_from_beads_or_from_the_image():
    beads = np.full((80, 80), 100.0)
    beads[[20, 25, 60], [20, 58, 35]] = 50_000
    tifffile.imwrite("beads.tif", blurred(beads, bell((15, 15), 1.5)))
    tifffile.imwrite("soft.tif", blurred(blocks((128, 128)), bell((15, 15), 1.5)))
    assert main(["psf", "-o", "1.tif", "--beads", "beads.tif"]) == 0
    assert main(["psf", "-o", "2.tif", "--image", "soft.tif", "--psf-model", "gaussian"]) == 0
    for name in ("1.tif", "2.tif"):
        assert read_image(name).pixels.max() == pytest.approx(bell((15, 15), 1.5).max(), rel=0.2)
    assert main(["psf", "-o", "beads.tif", "--beads", "beads.tif", "--overwrite"]) == 2


def test_a_psf_never_replaces_the_flat_field(capsys):
    tifffile.imwrite("flat.tif", np.ones(IMAGE.shape))
    flags = ["--image=a.tif", "--psf-file=psf.tif", "--background=flat-field", "--overwrite"]
    assert main(["psf", *flags, "--flat-file", "flat.tif", "-o", "flat.tif"]) == 2
    assert "is an input" in capsys.readouterr().err


@pytest.mark.parametrize("axes", ["CYX", "TYX"])
def test_channels_or_frames_of_beads_are_not_taken_for_depths(axes, capsys):
    write_image(100 + 1e5 * bell((15, 40, 40), 1.5), "beads.tif", Header(axes))
    assert main(["psf", "-o", "1.tif", "--beads", "beads.tif"]) == 2
    assert axes in capsys.readouterr().err
    assert main(["psf", "-o", "1.tif", "--beads", "beads.tif", "--axes", "ZYX"]) == 0


@pytest.mark.skipif(os.name == "nt", reason="a closed pipe is another error there")
def test_info_ends_quietly_when_its_reader_has_gone(monkeypatch):
    read, write = os.pipe()
    os.close(read)
    with os.fdopen(write, "w", buffering=1) as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        assert main(["info", "a.tif", "psf.tif"]) == 0


def test_a_run_loads_no_qt():
    script = (
        "import sys; from napari_delad.cli import main; main(sys.argv[1:]); print(*sys.modules)"
    )
    loaded = subprocess.check_output(
        [sys.executable, "-c", script, *RUN, "a.tif", "-o", "b.tif"], text=True
    )
    assert "torch" in loaded.split() and not {"qtpy", "napari", "distributed"} & set(loaded.split())


def test_a_psf_file_is_matched_to_the_image_by_voxel_size_and_channel():
    optics = {"na": 1.0, "n_immersion": 1.333, "channel_wavelengths_nm": (450, 650)}
    flags = ["--na=1", "--n-immersion=1.333", "--channel-wavelengths-nm", "450", "650"]
    assert main(["psf", "-o", "fine.tif", "--pixel-um=0.05", *flags]) == 0
    settings = {"method": "fast", "axes": "CYX", "pixel_um": 0.1}
    given = deconvolve([IMAGE, IMAGE], "fine.tif", **settings)
    simulated = deconvolve([IMAGE, IMAGE], psf_model="gibson-lanni", **optics, **settings)
    assert "resampled" in given.notes[0]
    np.testing.assert_allclose(given.psf.max((1, 2)), simulated.psf.max((1, 2)), rtol=0.1)
