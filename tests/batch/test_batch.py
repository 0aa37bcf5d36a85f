import csv
import errno
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
from simulated import DATA, needs_data

from napari_delad import BatchSettings, InputError, Recipe, deconvolve, run_batch
from napari_delad.batch import executor, plan
from napari_delad.cli import main
from napari_delad.io import tiff
from napari_delad.io.header import Header
from napari_delad.io.images import read_image, write_image

RUN = ["run", "--psf", "psf.tif", "--method", "fast"]
NAMES = {"f1", "f2", "f10", "=b é <b>"}
pytestmark = pytest.mark.usefixtures("folder")


def outputs(folder="out", suffix=".ome.tif"):
    return {path.name.removesuffix(suffix) for path in Path(folder).glob(f"*{suffix}")}


def table():
    with Path("out/delad-results.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    "inputs", [["in"], ["in/*.tif"], ["in/f*", "in/=b é <b>.tif", "in/f1.tif"]]
)
def test_folders_and_patterns_give_what_the_api_gives(inputs):
    Path("in/notes.txt").write_text("not an image")
    Path("in/._f1.tif").write_text("what macOS leaves on a memory stick")
    assert main([*RUN, *inputs, "-o", "out"]) == 0
    assert outputs() == NAMES
    for name in NAMES:
        expected = deconvolve(f"in/{name}.tif", "psf.tif", method="fast").image
        np.testing.assert_array_equal(read_image(f"out/{name}.ome.tif").pixels, expected)
    assert [row["status"] for row in table()] == ["done"] * 4
    assert not any(cell.startswith("=") for row in table() for cell in row.values())


def test_a_pattern_keeps_its_subfolders_and_leaves_the_output_out(folder):
    shutil.copytree("in", "cruise/dive 1")
    shutil.copytree("in", "cruise/dive 2")
    for _ in range(2):
        assert main([*RUN, "cruise/**/f1*.tif", "-o", "cruise/out"]) == 0
    assert outputs("cruise/out/dive 1") == outputs("cruise/out/dive 2") == {"f1", "f10"}
    assert len(list(folder.glob("cruise/out/**/*.tif"))) == 4


def test_a_damaged_file_fails_alone_and_is_done_once_mended(capsys):
    whole = Path("in/f2.tif").read_bytes()
    Path("in/f2.tif").write_bytes(whole[:500])
    assert main([*RUN, "in", "-o", "out"]) == 1
    assert "f2.tif" in capsys.readouterr().err
    assert outputs() == NAMES - {"f2"}
    assert [Path(row["input"]).name for row in table() if row["status"] == "failed"] == ["f2.tif"]

    Path("in/f2.tif").write_bytes(whole)
    assert main([*RUN, "in", "-o", "out"]) == 0
    assert "1 done, 3 done before, 0 failed" in capsys.readouterr().out
    assert [row["status"] for row in table()] == ["done"] * 4


def test_a_stopped_batch_goes_on_without_redoing_anything():
    recipe = Recipe().changed(psf_file="psf.tif", method="fast")
    batch = run_batch(["in"], "out", recipe)
    next(progress for progress in batch if progress.outcome)
    batch.close()
    before = {path: path.stat().st_mtime_ns for path in Path("out").glob("*.tif")}
    assert 0 < len(before) < 4
    reports = list(run_batch(["in"], "out", recipe, BatchSettings(overwrite=True)))
    statuses = [report.outcome.status for report in reports if report.outcome]
    assert statuses == ["kept"] * len(before) + ["done"] * (4 - len(before))
    assert {path: path.stat().st_mtime_ns for path in before} == before
    shares = [report.progress for report in reports]
    assert shares == sorted(shares) and shares[-1] == 1
    assert any(report.seconds_left for report in reports)


def test_a_changed_recipe_psf_or_input_is_noticed(folder, capsys):
    assert main([*RUN, "in", "-o", "out"]) == 0
    Path("out/f2.ome.tif").unlink()
    before = contents(folder / "out")
    assert main([*RUN, "in", "-o", "out", "--strength", "2"]) == 2
    assert "strength was 1" in capsys.readouterr().err
    psf = tifffile.imread("psf.tif")
    tifffile.imwrite("psf.tif", psf**2)
    assert main([*RUN, "in", "-o", "out"]) == 2
    assert contents(folder / "out") == before

    tifffile.imwrite("psf.tif", psf)
    shutil.copy("in/f2.tif", "in/f1.tif")
    assert main([*RUN, "in", "-o", "out", "--memory-gb", "3"]) == 1
    assert "an earlier state" in capsys.readouterr().err
    assert main([*RUN, "in", "-o", "out", "--strength", "2", "--overwrite"]) == 0
    assert {read_image(path).header.recipe.strength for path in Path("out").glob("*.tif")} == {2}


@pytest.mark.parametrize(("shape", "pixel_um"), [((1, 5), 0.05), ((5, 1), 0.1)])
def test_a_psf_of_the_same_values_in_another_voxel_size_or_shape_is_noticed(shape, pixel_um):
    write_image(read_image("in/f1.tif").pixels, "a.tif", Header(pixel_um=0.1))
    line, run = np.array([[1.0, 2, 4, 2, 1]]), [*RUN, "a.tif", "-o", "out"]
    write_image(line, "psf.tif", Header(pixel_um=0.1), overwrite=True)
    assert main(run) == main(run) == 0
    write_image(line.reshape(shape), "psf.tif", Header(pixel_um=pixel_um), overwrite=True)
    assert main(run) == 2


@pytest.mark.parametrize("objects", ["bright", "dark"])
def test_only_a_frame_far_dimmer_than_its_series_is_restored_as_if_alone(objects):
    frame, gains = tifffile.imread("in/f1.tif"), {"half": 0.5, "dim": 0.02}
    for name, gain in gains.items():
        tifffile.imwrite(f"in/{name}.tif", np.float32(frame * gain))
    for name in ("f3", "f4"):
        shutil.copy("in/f2.tif", f"in/{name}.tif")
    for fit in ("once", "each"):
        assert main([*RUN, "in", "-o", fit, "--fit", fit, "--objects", objects]) == 0
    for name in gains:
        once, each = (tifffile.imread(*Path(fit).glob(f"{name}*")) for fit in ("once", "each"))
        assert np.allclose(once, each, atol=1e-3) == (name == "dim")


def test_a_full_disk_leaves_nothing_half_written_and_a_rerun_goes_on(monkeypatch):
    write, calls = tiff.write, []

    def filling(pixels, path, header):
        calls.append(path)
        if len(calls) > 2:
            path.write_bytes(b"II*")
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        write(pixels, path, header)

    with monkeypatch.context() as patch:
        patch.setattr(tiff, "write", filling)
        assert main([*RUN, "in", "-o", "out"]) == 1
    assert len(list(Path("out").glob("[!.]*"))) == 3 and not list(Path("out").glob("*.part"))
    assert sum("No space" in row["message"] for row in table()) == 2
    calls[-1].write_bytes(b"what a kill would have left")
    assert main([*RUN, "in", "-o", "out"]) == 0
    assert outputs() == NAMES and len(list(Path("out").iterdir())) == 5


@pytest.mark.parametrize(
    "arguments",
    [
        ["in/f1.tif", "-o", "in/f1.tif", "--overwrite"],
        ["in/f1.tif", "-o", "psf.tif", "--overwrite"],
        ["in/f1.tif", "-o", "link.tif", "--overwrite"],
        ["in/f1.tif", "-o", "in/f2.tif"],
        ["in", "-o", "in", "--overwrite"],
        ["in", "-o", "mine"],
        ["in", "-o", "many.zarr"],
        ["in/*.png", "-o", "out"],
    ],
)
def test_no_file_is_lost(folder, arguments):
    Path("link.tif").hardlink_to("in/f1.tif")
    Path("mine").mkdir()
    Path("mine/delad-results.csv").write_text("my own table")
    before = contents(folder)
    assert main([*RUN, *arguments]) != 0
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("flags", "suffix"),
    [(["--format", "png"], ".png"), (["--format", "zarr", "--dtype", "uint8"], ".ome.zarr")],
)
def test_eight_bit_output_keeps_the_grey_levels_and_never_wraps(flags, suffix):
    spot = np.zeros((40, 44))
    spot[17:24, 17:24] = tifffile.imread("psf.tif")
    tifffile.imwrite("in/f1.tif", np.uint8(250 * spot / spot.max()))
    assert main([*RUN, "in", "-o", "out", *flags]) == 0
    assert outputs(suffix=suffix) == NAMES
    exact = deconvolve("in/f1.tif", "psf.tif", method="fast").image
    assert exact.max() > 300
    written = read_image(f"out/f1{suffix}").pixels
    assert written.dtype == np.uint8
    np.testing.assert_array_equal(written, np.clip(np.rint(exact), 0, 255))
    assert any("clipped" in row["message"] for row in table())


@pytest.mark.parametrize("factor", [np.uint16(200), 1 / 255])
def test_grey_levels_that_eight_bits_cannot_hold_are_refused(factor, capsys):
    tifffile.imwrite("other.tif", tifffile.imread("in/f1.tif") * factor)
    assert main([*RUN, "other.tif", "-o", "out.tif", "--dtype", "uint8"]) == 1
    assert "cannot hold" in capsys.readouterr().err


@needs_data
def test_every_image_of_a_file_is_restored():
    pytest.importorskip("czifile")
    Path("out").mkdir()
    assert main([*RUN, str(DATA / "formats/xyz__multiple_images.czi"), "-o", "out"]) == 0
    assert outputs() == {"xyz__multiple_images", "xyz__multiple_images.series1"}


def test_workers_and_a_scheduler_exclude_each_other():
    with pytest.raises(InputError, match="not both"):
        BatchSettings.checked({"workers": 2, "scheduler": "tcp://127.0.0.1:1"})


def test_overwriting_a_finished_batch_does_it_again(capsys):
    for flags in ([], ["--overwrite"]):
        assert main([*RUN, "in", "-o", "out", *flags]) == 0
        assert "4 done, 0 done before" in capsys.readouterr().out


def test_a_file_that_holds_planes_of_an_input_is_not_replaced():
    planes = "".join(
        f'<TiffData FirstC="{c}" IFD="0" PlaneCount="1"><UUID FileName="c{c}.ome.tif">urn:uuid:{c}'
        "</UUID></TiffData>"
        for c in (0, 1)
    )
    for c in (0, 1):
        xml = (
            f'<OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06" UUID="urn:uuid:{c}">'
            '<Image ID="Image:0"><Pixels DimensionOrder="XYCZT" Type="uint8" SizeX="44" SizeY="40" '
            f'SizeC="2" SizeZ="1" SizeT="1">{planes}</Pixels></Image></OME>'
        )
        tifffile.imwrite(
            f"c{c}.ome.tif", tifffile.imread("in/f1.tif"), description=xml, metadata=None, ome=False
        )
    before = Path("c1.ome.tif").read_bytes()
    assert main([*RUN, "c0.ome.tif", "-o", "c1.ome.tif", "--overwrite"]) == 2
    assert Path("c1.ome.tif").read_bytes() == before


@pytest.mark.parametrize("output", ["big.zarr", "big.tif"])
def test_a_large_image_goes_on_at_the_next_tile_and_only_with_its_recipe(
    folder, monkeypatch, capsys, output
):
    for module in (executor, plan):
        monkeypatch.setattr(module, "IN_MEMORY_PIXELS", 1000)
    tifffile.imwrite("wide.tif", np.tile(tifffile.imread("in/f1.tif"), (5, 5)))
    recipe = Recipe().changed(psf_file="psf.tif", method="fast", memory_gb=0.004)
    batch = run_batch(["wide.tif"], output, recipe)
    next(report for report in batch if report.progress > 0.6)
    run = [*RUN, "wide.tif", "-o", output, "--memory-gb", "0.004"]
    assert main([*run, "--strength", "2", "--overwrite"]) == 1
    assert "Another run is writing" in capsys.readouterr().err
    batch.close()
    assert not Path(output).exists()
    assert main([*run, "--strength", "2"]) == 2
    assert main(run) == 0
    assert "finished parts were kept" in capsys.readouterr().out
    np.testing.assert_array_equal(
        read_image(output).pixels, deconvolve("wide.tif", recipe=recipe).image
    )
    assert not list(folder.glob(".*"))
