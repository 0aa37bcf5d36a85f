"""Files from real microscopes, which lie outside the project."""

from pathlib import Path

import pytest

from napari_delad import InputError
from napari_delad.io.images import read_header, read_image, series_names

DATA = Path(__file__).parents[3] / "shared" / "data"
PACKAGES = {".nd2": "nd2", ".czi": "czifile", ".lif": "liffile", ".dv": "mrc"}
LIF = "LeicaLASX_wavelength-sweep_example.lif"
CZI = "xyz__multiple_images.czi"


def real(name):
    path = next(DATA.rglob(name), None)
    if path is None:
        pytest.skip(f"{name} is not at hand")
    if path.suffix in PACKAGES:
        pytest.importorskip(PACKAGES[path.suffix])
    return path


def about(values):
    return tuple(value and pytest.approx(value, rel=1e-3) for value in values)


@pytest.mark.parametrize(
    ("name", "series", "axes", "shape", "pixel_z_na_index", "wavelengths"),
    [
        ("toxo.dv", 0, "CZYX", (2, 17, 128, 128), (0.1326, 0.3, 1.35, None), (525, 632)),
        ("example-zstack.nd2", 0, "ZYX", (11, 128, 128), (0.3234, 6, 0.75, 1), (512,)),
        (
            "example-multichannel.nd2",
            *(0, "CYX", (4, 256, 256), (0.3234, None, 0.75, 1), (None, 450, 512, 595)),
        ),
        (CZI, 1, "ZYX", (2, 251, 251), (0.1956, 0.3, 1.4, 1.518), (579,)),
        ("xyz_8bit__mitotic*.tif", 0, "ZYX", (6, 263, 263), (0.0852, 3, 1.4, 1.518), None),
        (LIF, 1, "CYX", (15, 64, 64), (0.1048, None, 1.3, 1.46), None),
        (LIF, 2, "TCZYX", (2, 10, 11, 64, 64), (0.1048, 0.5, 1.3, 1.46), range(550, 600, 5)),
        ("multi-channel.ome.tif", 0, "CYX", (3, 167, 439), (None,) * 4, None),
        ("xyzc_16bit*.tif", 0, "ZCYX", (45, 2, 130, 133), (0.5119, 0.4994, 1.2, 1.333), (455, 455)),
        ("zeiss.lsm", 0, "YX", (512, 512), (0.6919, None, 1.3, 1.515), (601,)),
        ("TSeries*2_Ch2_000003*", 2, "TCYX", (4, 2, 128, 128), (4.053, None, None, None), None),
        ("sharper_tiff_named.png", 0, "YX", (520, 696), (None,) * 4, None),
        ("psf_wl520nm*.tif", 0, None, (25, 256, 256), (None,) * 4, None),
    ],
)
def test_what_the_file_states(name, series, axes, shape, pixel_z_na_index, wavelengths):
    pixels, header = read_image(real(name), series)
    assert (header.axes, pixels.shape) == (axes, shape)
    stated = (header.pixel_um, header.z_step_um, header.na, header.n_immersion)
    assert stated == about(pixel_z_na_index)
    assert header.wavelengths_nm == (wavelengths and about(wavelengths))
    assert read_header(real(name), series) == header


def test_scenes_are_the_vendor_readers_own():
    path = real(CZI)
    whole = pytest.importorskip("czifile").imread(str(path)).squeeze()
    assert len(series_names(path)) == 2
    assert all((read_image(path, scene).pixels == whole[scene]).all() for scene in (0, 1))
    assert read_header(path).confocal


@pytest.mark.parametrize("name", ["example-zstack.nd2", "example-multichannel.nd2"])
def test_nd2_frames_are_the_vendor_readers_own(name):
    pixels, header = read_image(real(name))
    assert (pixels == pytest.importorskip("nd2").imread(real(name))).all()
    assert "#07FF00" in header.colours
    assert header.z_direction == ("deeper" if "Z" in header.axes else None)


def test_a_prairie_set_opens_without_a_word(caplog):
    member = real("TSeries*3_Ch1_000002*")
    assert len(series_names(member)) == 3
    assert (read_image(member).pixels == read_image(real("TSeries*1_Ch1_000001*")).pixels).all()
    assert not caplog.records


@pytest.mark.parametrize("kept", [0.001, 0.5])
@pytest.mark.parametrize("name", ["toxo.dv", "example-zstack.nd2", CZI, LIF])
def test_a_truncated_file_is_refused(tmp_path, name, kept):
    whole = real(name).read_bytes()
    (tmp_path / name).write_bytes(whole[: int(kept * len(whole))])
    with pytest.raises(InputError, match=name):
        read_image(tmp_path / name, len(series_names(real(name))) - 1)


@pytest.mark.parametrize(
    ("name", "modes", "pinholes", "excitations", "deconvolved"),
    [
        ("example-cerevisiae.nd2", (None, "spinning-disk"), (None, 1.267), (405, 488), False),
        ("xyzc_16bit*.tif", ("confocal", "widefield"), (1.24, 1), (405, 405), False),
        ("xyz_8bit__mitotic*.tif", ("confocal",), (1.003,), None, False),
        (CZI, ("confocal",), (8.7,), (561,), True),
        ("toxo.dv", (None, None), None, None, True),
    ],
)
def test_the_optics_of_each_channel(name, modes, pinholes, excitations, deconvolved):
    header = read_header(real(name))
    assert header.modes_of(len(modes)) == modes
    assert header.pinholes_airy == (pinholes and about(pinholes))
    assert (header.excitations_nm, bool(header.deconvolved)) == (excitations, deconvolved)
