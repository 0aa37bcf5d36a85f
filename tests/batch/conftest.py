import numpy as np
import pytest
import tifffile
from simulated import bell, blocks, blurred


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """The working directory, with a PSF and four frames in `in`."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in").mkdir()
    psf = bell((7, 7), 1.2)
    tifffile.imwrite("psf.tif", psf)
    for seed, name in enumerate(["f1", "f2", "f10", "=b é <b>"]):
        image = blurred(blocks((40, 44), seed), psf, seed=seed)
        tifffile.imwrite(f"in/{name}.tif", np.rint(image).astype(np.uint8))
    return tmp_path
