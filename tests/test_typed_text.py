import pytest

from napari_delad import InputError, Recipe
from napari_delad.settings.base import from_text
from napari_delad.settings.recipe import FIELDS


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("pixel_um", " 0,13", 0.13),
        ("n_immersion", "1,515", 1.515),
        ("channel_wavelengths_nm", "450, 520.5", (450, 520.5)),
        ("channel_wavelengths_nm", "450,520", (450, 520)),
        ("channel_wavelengths_nm", "450,5; 520", (450.5, 520)),
        ("channel_pinholes_airy", "0,8 1.5", (0.8, 1.5)),
        ("channel_modes", "confocal,transmitted", ("confocal", "transmitted")),
    ],
)
def test_typed_text_becomes_its_value(name, text, value):
    assert from_text(FIELDS[name], text) == value


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("sweep_um", "20,000", "sweep_um = '20,000' is not a number such as 0.13 or 1500."),
        ("wavelength_nm", "green", "wavelength_nm = 'green' is not a number such as 0.13 or 1500."),
        ("na", "14", "na = 14.0 must be at most 2."),
        ("channel_wavelengths_nm", "450 50", "channel_wavelengths_nm = 50.0 must be at least 100."),
        (
            "channel_wavelengths_nm",
            "0.525, 0.632",
            "A wavelength of 0.525 nm looks like micrometres. Give 525.",
        ),
    ],
)
def test_bad_text_gets_a_plain_message(name, text, message):
    with pytest.raises(InputError) as error:
        Recipe().changed(**{name: from_text(FIELDS[name], text)})
    assert str(error.value) == message
