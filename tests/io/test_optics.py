"""The modes, optics and history that files state."""

import numpy as np
import pytest
import tifffile

from napari_delad.io.header import Header, deconvolution_in
from napari_delad.io.images import read_header, write_image

PIXELS = np.ones((3, 2, 8, 9), np.uint16)


def ome(path, channels, objective="", sizes=""):
    tifffile.imwrite(
        path,
        PIXELS,
        photometric="minisblack",
        metadata=None,
        description=f"""<?xml version="1.0"?>
        <OME xmlns="http://www.openmicroscopy.org/Schemas/OME/2016-06">
        <Instrument ID="Instrument:0"><Objective ID="Objective:0" {objective}/></Instrument>
        <Image ID="Image:0"><Pixels ID="Pixels:0" DimensionOrder="XYCZT" Type="uint16" {sizes}
        SizeX="9" SizeY="8" SizeC="2" SizeZ="3" SizeT="1">
        <Channel ID="Channel:0" {channels[0]}/><Channel ID="Channel:1" {channels[1]}/>
        <TiffData/></Pixels></Image></OME>""",
    )
    return read_header(path)


def test_ome_states_the_immersion_and_each_channels_optics(tmp_path):
    disk = 'AcquisitionMode="SpinningDiskConfocal" EmissionWavelength="500" PinholeSize="61"'
    header = ome(
        tmp_path / "a.tif",
        [f'{disk} ExcitationWavelength="488"', 'AcquisitionMode="WideField" ContrastMethod="DIC"'],
        'LensNA="0.8" Immersion="WaterDipping" NominalMagnification="40"',
    )
    assert (header.na, header.n_immersion) == (0.8, 1.333)
    assert header.modes == ("spinning-disk", "transmitted")
    assert (header.excitations_nm, header.pinholes_airy) == ((488, None), (2, None))


def test_a_z_step_of_one_micrometre_is_read(tmp_path):
    sizes = 'PhysicalSizeX="{0}" PhysicalSizeY="{0}" PhysicalSizeZ="1"'
    assert ome(tmp_path / "a.tif", ["", ""], sizes=sizes.format(0.2)).z_step_um == 1
    assert ome(tmp_path / "b.tif", ["", ""], sizes=sizes.format(1)).z_step_um is None
    for unit, step in (("micron", 1), ("inch", None), ("pixel", None)):
        metadata = {"axes": "ZCYX", "unit": unit}
        tifffile.imwrite(tmp_path / "c.tif", PIXELS, imagej=True, metadata=metadata)
        assert read_header(tmp_path / "c.tif").z_step_um == step


@pytest.mark.parametrize("name", ["a.tif", "a.zarr"])
@pytest.mark.parametrize("modes", [["other", "widefield"], ["spinning-disk"] * 2, ["sted", None]])
def test_the_channels_optics_come_back(tmp_path, name, modes):
    header = Header("ZCYX", excitations_nm=(405, None), pinholes_airy=(None, 2), deconvolved="x")
    write_image(PIXELS, tmp_path / name, header.with_modes(modes))
    assert read_header(tmp_path / name).modes_of(2) == tuple(modes)
    assert read_header(tmp_path / name).with_modes([]) == header


def test_a_history_tells_only_of_a_deconvolution_that_was_done(tmp_path):
    tifffile.imwrite(tmp_path / "a.tif", PIXELS[0, 0], software="deconwolf 0.4")
    assert read_header(tmp_path / "a.tif").deconvolved == "deconwolf 0.4"
    assert deconvolution_in("GFP\nDeconvolved, 10 cycles") == "Deconvolved, 10 cycles"
    plans = ("raw, for deconvolution", "not deconvolved", "Online|Deconvolution = false")
    plans += ("Location = D:\\deconvolution\\a.czi",)
    assert deconvolution_in(*plans) is None
