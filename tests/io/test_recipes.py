import os
import shlex

import numpy as np
import pytest
import tifffile
from simulated import bell, blocks, blurred

from napari_delad import InputError, Recipe, deconvolve, load_recipe, save_recipe
from napari_delad.cli import main
from napari_delad.io.images import read_image
from napari_delad.io.recipes import as_command, as_python
from napari_delad.settings.recipe import FIELDS, SECTIONS

PSF = bell((7, 7), 1.2)
RECIPE = Recipe().changed(strength=1e-3 / 0.7, psf_pixels=PSF, steps=2, pixel_um=0.0645)


def test_names_are_unique_and_every_setting_is_explained():
    general = len(Recipe.model_fields) - len(SECTIONS)
    assert len(FIELDS) == general + sum(len(model.model_fields) for model in SECTIONS.values())
    assert all(field.title and field.description for field in FIELDS.values())


def test_a_recipe_survives_saving_and_is_not_overwritten_unasked(tmp_path):
    save_recipe(RECIPE, tmp_path / "r.toml")
    with pytest.raises(InputError, match="already exists"):
        save_recipe(Recipe(), tmp_path / "r.toml")
    assert load_recipe(tmp_path / "r.toml") == RECIPE


def test_a_recipe_from_a_windows_editor_loads_and_finds_files_beside_it(tmp_path):
    text = '\ufeffversion = 1\r\nstrength = 2\r\n[psf]\r\npsf_file = "bille é.tif"\r\n'
    (tmp_path / "r.toml").write_bytes(text.encode())
    expected = Recipe().changed(strength=2, psf_file=str(tmp_path / "bille é.tif"))
    assert load_recipe(tmp_path / "r.toml") == expected


def test_a_windows_path_works_or_is_named_as_one(tmp_path):
    text = "version = 1\n[psf]\npsf_file = 'beads\\a.tif'\n[ground]\nflat_file = 'Q:\\flat.tif'"
    (tmp_path / "r.toml").write_text(text)
    recipe = load_recipe(tmp_path / "r.toml")
    assert recipe.psf.psf_file == str(tmp_path / "beads" / "a.tif")
    with pytest.raises(InputError, match="no file" if os.name == "nt" else "Windows path"):
        read_image(recipe.ground.flat_file)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"strength = 2", "version = 3"),
        (b"version = 4", "Upgrade"),
        (b"version = 1\nstrength = 1,5", "line 2"),
        (b"version = 1\nstrenght = 2", "strenght"),
        (b'version = 1\n[psf]\npsf_pixels = "AAAA"', "damaged"),
        ("version = 1".encode("utf-16"), "UTF-8"),
        ("version = 1".encode("utf-16-le"), "UTF-8"),
        ("version = 1 # µm".encode("cp1252"), "UTF-8"),
        (b'version = 1\n[psf]\npsf_file = "C:\\Users\\psf.tif"', "backslash"),
        (b'version = 1\n[psf]\npsf_file = "new\\beads.tif"', "backslash"),
    ],
)
def test_a_bad_recipe_names_its_fault(tmp_path, content, cause):
    (tmp_path / "r.toml").write_bytes(content)
    with pytest.raises(InputError, match=cause):
        load_recipe(tmp_path / "r.toml")


@pytest.mark.parametrize(
    "settings",
    [
        {"psf_pixels": PSF, "strength": 0.7, "steps": 3},
        {"preset": "widefield", "na": 1.3, "pixel_um": 0.1, "channel_wavelengths_nm": [610]},
    ],
)
def test_the_python_and_the_command_reproduce_a_result(tmp_path, settings):
    source, output = tmp_path / "it's $HOME & é.tif", tmp_path / "out.tif"
    tifffile.imwrite(source, blurred(blocks((40, 40)), PSF))
    result, namespace = deconvolve(source, **settings), {}
    exec(as_python(result.recipe, str(source)), namespace)
    np.testing.assert_array_equal(namespace["result"].image, result.image)
    if os.name != "nt":
        assert main(shlex.split(as_command(result.recipe, str(source), str(output)))[1:]) == 0
        np.testing.assert_array_equal(read_image(output).pixels, result.image)


def test_a_recipe_that_cannot_be_saved_says_why(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="could not be written"):
        save_recipe(RECIPE, "", overwrite=True)
    with pytest.raises(InputError, match="not UTF-8"):
        save_recipe(Recipe().changed(psf_file="caf\udce9.tif"), "r.toml")
    assert not list(tmp_path.iterdir())


def test_a_flat_field_file_overrides_the_one_stored_in_a_recipe(tmp_path):
    image, flat = blurred(blocks((40, 40)), PSF), np.linspace(1, 2, 40) * np.ones((40, 1))
    tifffile.imwrite(tmp_path / "flat.tif", flat)
    recipe = RECIPE.changed(background="flat-field", flat_pixels=flat.T)
    np.testing.assert_array_equal(
        deconvolve(image, recipe=recipe, flat_file=str(tmp_path / "flat.tif")).image,
        deconvolve(image, recipe=recipe, flat_pixels=flat).image,
    )
