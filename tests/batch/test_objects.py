"""The table of a batch's objects, and its archives for EcoTaxa."""

import io
import shutil
from contextlib import closing
from pathlib import Path
from zipfile import ZipFile

import numpy as np
import pandas as pd
import pytest
import tifffile
from PIL import Image
from simulated import bell, blurred

from napari_delad import BatchSettings, InputError, Recipe, find_objects, run_batch
from napari_delad.batch import ecotaxa, objects
from napari_delad.cli import main
from napari_delad.io.images import read_image

PISCO = "20241118-18081290_083.490bar_08.21C"
NAMES = [PISCO, "=b é,\t<b>", "f2", "f10"]
RECIPE = Recipe().changed(method="fast", psf_model="gaussian", sigma_px=1, pixel_um=22.5)
TABLE, ARCHIVE = Path("out/delad-objects.csv"), Path("out/delad-ecotaxa.zip")


def frame(count):
    sharp = np.full((48, 100), 200.0)
    for number in range(count):
        sharp[15:27, 12 + 28 * number : 24 + 28 * number] = 60
    return np.rint(blurred(sharp, bell((7, 7), 1))).astype(np.uint8)


@pytest.fixture(autouse=True)
def cruise(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for name, count in zip(NAMES, (1, 2, 0, 3), strict=True):
        tifffile.imwrite(f"in/{name}.tif", frame(count))


def run(inputs="in", output="out", recipe=RECIPE, **options):
    reports = list(run_batch([inputs], output, recipe, BatchSettings(**options)))
    return [r.outcome.status for r in reports if r.outcome], " ".join(r.phase for r in reports)


def tsv(path):
    with ZipFile(path) as archive:
        (name,) = (name for name in archive.namelist() if name.endswith(".tsv"))
        assert name.startswith("ecotaxa_") and archive.read(name).decode()[0] == "\ufeff"
        cells = pd.read_csv(archive.open(name), sep="\t", dtype=str, keep_default_na=False)
        assert {*archive.namelist()} == {name, *cells["img_file_name"][1:]}
    return cells.iloc[0], cells[1:]


def test_the_table_has_what_the_api_finds_in_each_output(capsys):
    flags = "--method fast --psf-model gaussian --sigma-px 1 --pixel-um 22.5 --measure"
    assert main(["run", "in", "-o", "out", *flags.split()]) == 0
    assert TABLE.name in capsys.readouterr().out and not ARCHIVE.exists()
    table = pd.read_csv(TABLE)
    assert table["file"].tolist() == [f"{PISCO}.tif", *[f"'{NAMES[1]}.tif"] * 2, *["f10.tif"] * 3]
    expected = find_objects(read_image("out/f10.ome.tif").pixels, 22.5).table
    np.testing.assert_allclose(table[list(expected)][3:], expected, atol=1e-4)
    stated = table[["time", "pressure_bar", "depth_m", "temperature_c"]]
    assert stated.iloc[0].tolist() == ["2024-11-18T18:08:12.900", 83.49, 820.23, 8.21]
    assert stated[1:].isna().all(axis=None)


def test_an_archive_has_both_crops_of_each_object_by_ecotaxas_rules():
    run(ecotaxa=True, format="png")
    types, rows = tsv(ARCHIVE)
    assert {name.split("_")[0] for name in rows} == {"img", "object", "sample"}
    assert set(types) == {"[t]", "[f]"}
    rows.loc[:, types == "[f]"].replace("", "nan").astype(float)
    assert rows["img_rank"].tolist() == ["0", "1"] * 6 and rows["object_id"].nunique() == 6
    first = rows.iloc[0]
    assert (first["object_date"], first["object_time"]) == ("20241118", "180812")
    assert first["object_depth_min"] == first["object_depth_max"] == "820.23"
    top, left, bottom, right = (int(first[f"object_{side}"]) for side in ecotaxa.BOX)
    box = np.s_[top - 8 : bottom + 8, left - 8 : right + 8]
    with ZipFile(ARCHIVE) as archive:
        crops = [Image.open(io.BytesIO(archive.read(name))) for name in rows["img_file_name"][:2]]
    np.testing.assert_array_equal(crops[0], read_image(f"out/{PISCO}.png").pixels[box])
    np.testing.assert_array_equal(crops[1], frame(1)[box])


@pytest.mark.parametrize("phase", ["2 of 4 images", "Gathering the objects"])
def test_any_history_ends_in_the_same_table_and_archive(phase):
    run(output="once", ecotaxa=True)
    run("in/f10.tif")
    run("in/f2.tif", measure=True, cut=50)
    with closing(run_batch(["in"], "out", RECIPE, BatchSettings(ecotaxa=True))) as batch:
        next(report for report in batch if report.phase == phase)
    assert "failed" not in run(ecotaxa=True)[0]
    for path in (TABLE, ARCHIVE):
        assert path.read_bytes() == Path("once", path.name).read_bytes()


def test_only_what_changed_is_measured_again_and_other_batches_keep_their_rows(monkeypatch):
    run(measure=True)
    with monkeypatch.context() as patch:
        patch.setattr(objects, "find_objects", None)
        assert run(measure=True)[0] == ["kept"] * 4
    assert "3 outputs of other batches" in run("in/f10.tif", measure=True, cut=50)[1]
    assert pd.read_csv(TABLE)["cut"].tolist() == [10] * 3 + [50] * 3
    Path(f"out/{PISCO}.ome.tif").unlink()
    run("in/f10.tif", measure=True, format="png")
    assert pd.read_csv(TABLE)["output"].tolist()[2:] == ["f10.png"] * 3


def test_workers_measure_earlier_and_new_outputs_alike():
    run(output="alone", ecotaxa=True)
    run("in/f10.tif")
    assert sorted(run(ecotaxa=True, workers=1)[0]) == ["done"] * 3 + ["kept"]
    assert ARCHIVE.read_bytes() == Path("alone", ARCHIVE.name).read_bytes()


@pytest.mark.parametrize("path", [TABLE, ARCHIVE])
def test_a_file_that_a_user_has_edited_is_replaced_only_when_asked(path):
    run("in/f10.tif", ecotaxa=True)
    ours = path.read_bytes()
    path.write_bytes(edited := ours.replace(b"f10", b"f11"))
    with pytest.raises(InputError, match="is not as delad wrote it"):
        run(ecotaxa=True)
    assert path.read_bytes() == edited and not Path("out/f2.ome.tif").exists()
    run("in/f10.tif", ecotaxa=True, overwrite=True)
    assert path.read_bytes() == ours


def test_archives_are_divided_and_none_is_left_over(monkeypatch):
    monkeypatch.setattr(ecotaxa, "MOST_OBJECTS", 2)
    run(ecotaxa=True)
    names = [set(tsv(path)[1]["object_id"]) for path in Path("out").glob("*.zip")]
    assert len(names) == 3 and len(set.union(*names)) == 6
    run(ecotaxa=True, min_area_px=1000)
    assert list(Path("out").glob("*.zip")) == [ARCHIVE] and tsv(ARCHIVE)[1].empty


def test_each_plane_of_a_16_bit_movie_is_measured_beside_a_single_output():
    shutil.rmtree("in")
    np.save("movie.npy", 257 * np.stack([frame(1), frame(2)], -1).astype(np.uint16))
    run("movie.npy", "movie.zarr", RECIPE.changed(axes="YXT"), ecotaxa=True)
    table = pd.read_csv(TABLE.name)
    assert table["plane"].tolist() == [0, 1, 1] and set(table["cut"]) == {2570}
    with ZipFile(ARCHIVE.name) as archive:
        assert abs(Image.open(archive.open(archive.namelist()[1])).getpixel((0, 0)) - 200) < 5


def test_a_frame_that_cannot_be_measured_is_still_restored():
    np.save("in/subtracted.npy", frame(1) - 300.0)
    assert run(measure=True)[0].count("failed") == 1
    assert "restored, but not measured" in Path("out/delad-results.csv").read_text("utf-8")
    assert Path("out/subtracted.ome.tif").exists() and len(pd.read_csv(TABLE)) == 6
