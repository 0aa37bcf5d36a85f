"""DeltaVision DV, through mrc."""

import re
from pathlib import Path

import mrc

from napari_delad.io.header import Header, deconvolution_in, rounded
from napari_delad.io.raw import RawArray
from napari_delad.io.series import Series, axis_roles


def open_series(path: Path) -> list[Series]:
    with mrc.DVFile(path) as file:
        stated = file.hdr
        waves = (stated.wave1, stated.wave2, stated.wave3, stated.wave4, stated.wave5)
        # The file holds the lens's catalogue number, which mrc turns into "100X/1.35, ...".
        aperture = re.search(r"\dX/(\d\.\d+)", file.lens, re.IGNORECASE)
        header = Header(
            axes=axis_roles(file.axes, file.shape),
            na=rounded(aperture[1]) if aperture else None,
            wavelengths_nm=tuple(map(rounded, waves[: stated.nc])),
            deconvolved=deconvolution_in(*_titles(path)),
        )
        steps = {"Z": stated.dz, "Y": stated.dy, "X": stated.dx}
        if set(steps.values()) != {1}:
            header = header.with_steps({axis: rounded(step) for axis, step in steps.items()})
        # The planes follow a header of 1024 bytes and an extended one.
        return [
            Series("", header, [RawArray(path, 1024 + stated.ext_hdr_len, file.shape, file.dtype)])
        ]


def _titles(path: Path) -> list[str]:
    """Read the ten lines of 80 characters that end the header. Each processing step adds one."""
    with path.open("rb") as file:
        text = file.read(1024).decode("latin-1")
    return [text[start : start + 80] for start in range(224, 1024, 80)]
