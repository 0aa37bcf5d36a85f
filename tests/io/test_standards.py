"""What is written follows the OME standards, as independent libraries judge it."""

from dataclasses import replace
from importlib.metadata import distribution

import numpy as np
import pytest
import tifffile
import yaozarrs
import zarr
from lxml import etree

from napari_delad import Recipe
from napari_delad.io import ome_zarr
from napari_delad.io.header import OME_MODES, Header
from napari_delad.io.images import write_image

SIZES = {"T": 4, "C": 2, "Z": 5, "Y": 8, "X": 9, "S": 3}
FULL = Header(
    pixel_um=0.0645,
    z_step_um=0.2,
    time_step_s=1.5,
    na=1.4,
    n_immersion=1.518,
    channel_names=('<b>Hoechst</b> & "é"', "GFP"),
    wavelengths_nm=(None, 520.5),
    excitations_nm=(405, 488),
    origin=(1, -2, 3.5),
    recipe=Recipe(),
    colours=("#FF00FF", None),
    stage_um=(10, -200.5, 300),
    z_direction="shallower",
)
CASES = pytest.mark.parametrize(
    ("axes", "dtype", "header"),
    [
        ("YX", "bool", Header()),
        ("YXS", "uint8", Header(na=0.8, stage_um=(None, 1, 2))),
        ("ZCYX", "uint16", FULL),
        ("CZYXS", "float64", FULL),
        ("TTXYC", "float16", FULL),
    ],
)


def written(path, axes, dtype, header):
    write_image(np.ones([SIZES[axis] for axis in axes], dtype), path, replace(header, axes=axes))
    return path


@pytest.fixture(scope="module")
def schema():
    """The copy that ome-types ships. Its code is not imported: 0.7 fails beside xsdata 27."""
    path = distribution("ome-types").locate_file("ome_types/ome-2016-06.xsd")
    tree = etree.fromstring(path.read_bytes())
    tree.remove(tree.find("{*}import"))  # of a schema on the web, from which it uses no type
    return etree.XMLSchema(tree)


@CASES
def test_the_ome_xml_is_valid(tmp_path, schema, axes, dtype, header):
    xml = tifffile.tiffcomment(written(tmp_path / "a.tif", axes, dtype, header))
    schema.assertValid(etree.fromstring(xml.encode()))
    assert not schema.validate(etree.fromstring(xml.replace("SizeX", "Width").encode()))


@pytest.mark.parametrize("mode", OME_MODES)
def test_each_imaging_mode_is_a_word_of_the_schema(tmp_path, schema, mode):
    path = written(tmp_path / "a.tif", "ZCYX", "uint16", FULL.with_modes([mode, None]))
    root = etree.fromstring(tifffile.tiffcomment(path).encode())
    schema.assertValid(root)
    assert root.find(".//{*}Channel").get("AcquisitionMode") == OME_MODES[mode]


@CASES
def test_the_ome_zarr_is_valid(tmp_path, monkeypatch, axes, dtype, header):
    monkeypatch.setattr(ome_zarr, "COARSEST_SIDE", 4)
    path = written(tmp_path / "a.zarr", axes, dtype, header)
    yaozarrs.validate_zarr_store(path)
    image = yaozarrs.v05.Image.model_validate(zarr.open_group(path, mode="r").attrs["ome"])
    assert len(image.multiscales[0].datasets) == 3
