import numpy as np
import pytest
from simulated import bell, blocks, blurred

from napari_delad import InputError, deconvolve, load_recipe, save_recipe
from napari_delad.cli import main
from napari_delad.io.header import Header
from napari_delad.io.images import read_image, write_image

IMAGE = np.stack([blurred(blocks((32, 36), n), bell((7, 7), 1.2)) for n in range(3)]).astype("f4")
QUICK = {"sigma_px": 1.2, "method": "fast", "axes": "CYX"}


def test_each_channel_gets_its_strength_or_is_copied(tmp_path):
    result = deconvolve(IMAGE, channel_strengths=(0.5, 1, 8), skip_channels=[1], **QUICK)
    for number, strength in ((0, 0.5), (2, 8)):
        alike = deconvolve(IMAGE, recipe=result.recipe, strength=strength)
        np.testing.assert_array_equal(result.image[number], alike.image[number])
        assert not np.allclose(result.image[2 - number], alike.image[2 - number])
    np.testing.assert_array_equal(result.image[1], IMAGE[1])
    assert "Channel 1 is skipped, so it is left as it is." in result.notes

    save_recipe(result.recipe, tmp_path / "r.toml")
    assert load_recipe(tmp_path / "r.toml") == result.recipe
    write_image(IMAGE, source := tmp_path / "a.tif", Header("CYX"))
    flags = [
        "--sigma-px",
        "1.2",
        "--method",
        "fast",
        "--channel-strengths",
        "0.5",
        "1",
        "8",
        "--skip-channels",
        "1",
    ]
    assert main(["run", str(source), "-o", str(tmp_path / "b.tif"), *flags]) == 0
    np.testing.assert_array_equal(read_image(tmp_path / "b.tif").pixels, result.image)


def test_a_channel_without_a_model_can_be_skipped():
    optics = {"na": 1.2, "pixel_um": 0.1, "channel_modes": ("confocal", "sted", "confocal")}
    result = deconvolve(IMAGE, axes="CYX", method="fast", skip_channels=[1], **optics)
    assert [np.array_equal(*pair) for pair in zip(result.image, IMAGE, strict=True)] == [0, 1, 0]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"channel_strengths": (1, 2)}, "2 values, but .* 3 channels"),
        ({"skip_channels": (3,)}, "names channel 3, counting from 0, but .* 3 channels"),
        ({"skip_channels": (0, 1, 2)}, "none is left"),
    ],
)
def test_settings_that_do_not_fit_the_channels_are_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        deconvolve(IMAGE, **QUICK, **settings)
