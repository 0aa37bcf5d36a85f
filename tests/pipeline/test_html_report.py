"""The HTML report holds all that it shows, from the API and from the command."""

import base64
import io
import re
from dataclasses import replace
from pathlib import Path

import dask.array
import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from napari_delad import InputError, deconvolve, save_report
from napari_delad.cli import main
from napari_delad.io.header import Header
from napari_delad.io.images import write_image

RNG = np.random.default_rng(0)
POINTS = 3e4 * (RNG.random((2, 12, 48, 48)) > 0.997)
STACK = RNG.poisson(20 + ndimage.gaussian_filter(POINTS, (0, 1.2, 1.5, 1.5))).astype(np.uint16)


def pictures(page):
    found = re.findall(r'src="data:image/png;base64,([^"]*)"', page)
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in found]


def test_the_command_reports_on_a_stored_result(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    names = ("<script>alert(1)</script>", "GFP")
    write_image(STACK, "a&b.tif", Header("CZYX", 0.1, 0.3, 1.3, channel_names=names))
    flags = ["--method=rl", "--rl-iterations=3", "--aberrations=none", "--na=1.2"]
    assert main(["run", "a&b.tif", "-o", "out.tif", *flags]) == 0
    report = ["report", "out.tif", "--image", "a&b.tif", "-o", "page.html"]
    assert main(report) == 0
    assert "for 3 iterations" in capsys.readouterr().out
    page = (tmp_path / "page.html").read_text("utf-8")
    for words in ("a&amp;b.tif", "&lt;script&gt;", "the file says 1.3", "Axial resolution", "µm"):
        assert words in page
    assert "<script" not in page
    assert all(link.startswith("data:") for link in re.findall(r'(?:src|href)="([^"]*)', page))
    shapes = [picture.shape for picture in pictures(page)]
    assert len(shapes) == 12 and shapes[:4] == [(48, 48)] * 2 + [(12, 48)] * 2

    (tmp_path / "page.html").write_text("mine")
    assert main(report) == 2 and (tmp_path / "page.html").read_text() == "mine"
    assert main([*report, "--overwrite"]) == 0
    assert main(["report", "a&b.tif"]) == 2
    assert "holds no recipe" in capsys.readouterr().err


def test_a_report_refuses_another_image_and_another_kind_of_file(tmp_path):
    result = deconvolve(STACK[0, 5], sigma_px=1.5, method="fast")
    with pytest.raises(InputError, match="another image"):
        save_report(STACK[0, 6], result, tmp_path / "page.html")
    with pytest.raises(InputError, match=r"must end in \.html"):
        save_report(STACK[0, 5], result, tmp_path / "image.tif", overwrite=True)
    assert not list(tmp_path.iterdir())


def test_of_a_large_lazy_result_only_the_middle_is_read(tmp_path, monkeypatch):
    monkeypatch.setattr("napari_delad.pipeline.html_report.PLANE_SIDE", 96)
    read, plane = set(), STACK[0, 5]

    def block(block_id):
        read.add(block_id)
        return plane

    movie = dask.array.map_blocks(block, chunks=((48,) * 40,) * 2, meta=plane[:0])
    result = deconvolve(plane, sigma_px=1.5, method="fast")
    recipe = result.recipe.of_image(None)
    save_report(movie, replace(result, image=movie, recipe=recipe), tmp_path / "page.html")
    assert read == {(19, 19), (19, 20), (20, 19), (20, 20)}
    assert "Y 912 to 1007" in (tmp_path / "page.html").read_text("utf-8")


def test_the_documented_example_runs(tmp_path, monkeypatch):
    page = (Path(__file__).parents[2] / "docs/report.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    exec(re.search("```python\n(.*?)```", page, re.DOTALL)[1], names := {})
    assert names["before"] / 1.3 <= names["after"] <= names["before"]
    assert len(pictures(Path("report.html").read_text("utf-8"))) == 3


@pytest.mark.parametrize(
    ("image", "settings", "count"),
    [
        (STACK[0], {"axes": "ZYX", "stacks": "planes"}, 5),
        (STACK[0, :5], {"axes": "TYX", "background": "rolling"}, 3),
        (np.moveaxis(STACK[0, [2, 6, 10]], 0, -1), {}, 9),
        (STACK[0, 5, :9, :20], {}, 3),
        (np.where(STACK[0, 5] == 20, np.nan, STACK[0, 5]), {}, 3),
        (np.ones((40, 40)), {}, 0),
    ],
    ids=["planes", "movie", "dyes", "tiny", "damaged", "blank"],
)
def test_every_kind_of_image_gets_a_page(tmp_path, image, settings, count):
    result = deconvolve(image, sigma_px=1.5, method="rl", rl_iterations=2, **settings)
    save_report(image, result, tmp_path / "page.html")
    assert len(pictures((tmp_path / "page.html").read_text("utf-8"))) == count
