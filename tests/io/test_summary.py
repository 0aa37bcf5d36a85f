import numpy as np
import tifffile

from napari_delad.io.header import Header
from napari_delad.io.images import write_image
from napari_delad.io.summary import describe_file
from napari_delad.settings.recipe import Recipe


def lines_of(path):
    return [" ".join(line.split()) for line in describe_file(path).splitlines()]


def test_a_result_shows_its_optics_channels_and_recipe(tmp_path):
    recipe = Recipe().changed(strength=2, psf_pixels=np.ones((3, 5)))
    header = Header("CZYX", 0.0645, 0.2, 1.4, None, ("a\nb", ""), (450, None), True, recipe)
    write_image(np.ones((2, 3, 8, 9), np.uint16), tmp_path / "a.zarr", header)
    assert lines_of(tmp_path / "a.zarr")[1:] == [
        "shape 2 x 3 x 8 x 9",
        "type uint16",
        "axes CZYX (channel, depth, rows, columns)",
        "pixel size 0.0645 µm",
        "z step 0.2 µm",
        "microscope confocal",
        "NA 1.4",
        "immersion index not stated",
        r"channel 0 a\nb, emission 450 nm",
        "channel 1 unnamed, emission not stated",
        "recipe the defaults, except",
        "strength = 2.0",
        "psf_pixels = 3 x 5 array",
    ]


def test_each_series_says_what_it_does_not_state(tmp_path):
    for shape in [(5, 8, 9), (8, 9)]:
        tifffile.imwrite(tmp_path / "a.tif", np.ones(shape, np.uint8), append=True)
    lines = lines_of(tmp_path / "a.tif")
    assert f"{tmp_path / 'a.tif'}, series 1" in lines
    assert [lines.count(f"{what} not stated") for what in ("axes", "z step", "NA")] == [1, 1, 2]
