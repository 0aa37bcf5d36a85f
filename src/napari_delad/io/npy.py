"""NumPy's own format, which is never unpickled."""

from pathlib import Path

from numpy.lib.format import read_array_header_1_0, read_array_header_2_0, read_magic

from napari_delad.io.header import Header
from napari_delad.io.lazy import Raw
from napari_delad.io.series import Series, check_stored_size


def open_series(path: Path) -> list[Series]:
    with path.open("rb") as file:
        read_header = read_array_header_1_0 if read_magic(file) == (1, 0) else read_array_header_2_0
        shape, fortran_order, dtype = read_header(file)
        check_stored_size(shape, path)
        return [Series("", Header(), [Raw(path, file.tell(), shape, dtype, fortran_order)])]
