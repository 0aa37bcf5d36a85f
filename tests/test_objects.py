import numpy as np
import pandas as pd
import pytest
from scipy import ndimage
from skimage.measure import regionprops_table

from napari_delad import InputError, find_objects


def blobs(share=0.1, shape=(160, 200)):
    rng = np.random.default_rng(0)
    field = ndimage.gaussian_filter(rng.normal(size=shape), 3)
    dark = field > np.quantile(field, 1 - share)
    return np.where(dark, rng.integers(20, 185, shape), 200).astype(np.uint8)


def test_the_measures_are_those_of_regionprops():
    found = find_objects(frame := blobs(), pixel_um=22.5)
    ours = {
        "label": "label",
        "centroid-0": "y",
        "centroid-1": "x",
        "area": "area_um2",
        "equivalent_diameter_area": "diameter_um",
        "axis_major_length": "major_axis_um",
        "axis_minor_length": "minor_axis_um",
    }
    names = {name.split("-")[0] for name in ours} | {"intensity_mean"}
    theirs = regionprops_table(found.labels, frame, names, spacing=(22.5, 22.5))
    assert len(found.table) > 20
    for name, column in ours.items():
        scale = 22.5 if column in "yx" else 1
        np.testing.assert_allclose(scale * found.table[column], theirs[name])
    np.testing.assert_allclose(found.table["opacity"], 1 - theirs["intensity_mean"] / 200)
    spectrum = found.size_spectrum()
    edges = [*spectrum["from_um"], spectrum["to_um"].iloc[-1]]
    assert spectrum["count"].tolist() == [*np.histogram(found.table["diameter_um"], edges)[0]]
    assert spectrum["count"].sum() == len(found.table)


@pytest.mark.parametrize("share", [0.1, 0.7])
def test_without_bridges_it_is_a_plain_labelling_however_crowded(share):
    found = find_objects(frame := blobs(share), gap_px=0, min_area_px=1)
    np.testing.assert_array_equal(found.labels, ndimage.label(frame < 190, np.ones((3, 3)))[0])
    assert (found.background, found.cut) == (200, 10) and "diameter_um" not in found.table


@pytest.mark.parametrize("gap", range(5))
def test_gaps_are_bridged_up_to_the_limit_and_add_no_area(gap):
    frame = np.full((40, 40), 200)
    frame[:5, :5] = frame[5 + gap : 10 + gap, :5] = frame[35:, 35:] = 0
    frame[30 - gap : 35 - gap, 30 - gap : 35 - gap] = 0
    assert find_objects(frame).table["area_px"].tolist() == ([50] * 2 if gap <= 2 else [25] * 4)


@pytest.mark.parametrize("scale", [1, 1 / 255, 16, 257, 1e-5, 1e4])
def test_the_usual_cut_follows_the_scale_and_a_given_one_does_not(scale):
    frame = np.full((40, 60), 200.0)
    frame[5:15, 5:15], frame[20:30, 30:50] = 191.5, 189
    assert find_objects(np.float32(scale * frame)).table["area_px"].tolist() == [200]
    assert len(find_objects(scale * frame, cut=5 * scale).table) == 2


def test_colour_uneven_light_dark_corners_and_nan_are_no_objects():
    frame = np.full((256, 256), 200.0)
    frame[100:120, 60:90] = frame[30:40, 120:130] = 100
    expected = find_objects(frame).table
    radius = np.hypot(*np.ogrid[-1:1:256j, -1:1:256j])
    holed = frame.copy()
    holed[150:200, :50], holed[5, 5] = np.nan, -np.inf
    for image in (
        np.dstack([frame] * 3).astype(np.uint8),
        frame * (1 - 0.15 * radius**2),
        6 + (frame - 6) * np.clip((1.04 - radius) * 20, 0, 1),
        holed,
    ):
        table = find_objects(image).table
        pd.testing.assert_frame_equal(table, expected, atol=0.01)


def test_an_opaque_animal_that_touches_the_rim_is_not_taken_for_a_dark_corner():
    frame = np.where(np.hypot(*np.ogrid[-1:1:256j, -1:1:256j]) < 1, 200, 6)
    frame[:120, 50:70] = 6
    (animal,) = find_objects(frame).table.itertuples()
    assert (animal.left, animal.right, animal.bottom) == (50, 70, 120) and animal.top < 60


@pytest.mark.parametrize("level", [0, 200, np.nan])
@pytest.mark.parametrize("shape", [(1, 1), (70, 70)])
def test_an_empty_frame_has_an_empty_table(level, shape):
    found = find_objects(np.full(shape, level), 1)
    assert list(found.table) == list(find_objects(blobs(), 1).table)
    assert found.table.empty and found.size_spectrum().empty and not found.labels.any()


@pytest.mark.parametrize(
    ("image", "settings", "cause"),
    [
        (np.ones((5, 9, 9)), {}, "one plane"),
        (blobs() - 200.0, {}, "at or below zero"),
        (blobs(), {"pixel_um": 0}, "pixel_um = 0"),
        (blobs(), {"cut": -1}, "cut = -1"),
    ],
)
def test_bad_input_is_named(image, settings, cause):
    with pytest.raises(InputError, match=cause):
        find_objects(image, **settings)
