"""The Judge dock gives the resolution, a FWHM, the methods text and the report."""

import re

import numpy as np
import pytest
from qtpy.QtWidgets import QApplication, QFileDialog
from scipy import ndimage

from napari_delad import measure_resolution
from napari_delad.gui.layers import HEADER
from napari_delad.io.header import Header


def test_the_judge_measures_in_um_and_writes_up_the_run(user, monkeypatch, tmp_path):
    scene = np.zeros((96, 96))
    scene[[20, 48, 70, 75], [30, 48, 20, 70]] = 1e5
    image = np.random.default_rng(0).poisson(ndimage.gaussian_filter(scene, 2) + 50.0)
    user.viewer.add_image(image, name="<b>beads", scale=(0.1, 0.1), units=("um", "um"))
    main = user.open()
    main.state.choose_psf("gaussian", sigma_px=2)
    user.run(main)
    dock = user.open("Judge")
    user.click(dock, "Judge")
    user.finish(dock.runner)
    assert f"Lateral resolution: {measure_resolution(image, 0.1):.3g} → " in dock.message.value
    assert "already deconvolved" not in dock.message.value
    assert dock.spectrum.isVisible() and dock.spectrum.height() > 150

    user.click(dock, "Line profile")
    user.viewer.layers["Line profile"].data = [np.array([(4.8, 3.0), (4.8, 6.6)])]
    before, after = map(float, re.findall(r"([\d.]+) µm", dock.profile.widths.value))
    assert before == pytest.approx(2.355 * 2 * 0.1, rel=0.03) and after < 0.8 * before

    user.click(dock, "Methods text")
    assert "set by the user: sigma 2 px" in QApplication.clipboard().text()
    monkeypatch.setattr(QFileDialog, "getSaveFileName", lambda *_: (str(tmp_path / "page"), ""))
    user.click(dock, "Report…")
    user.finish(dock.report.runner)
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "&lt;b&gt;beads" in page and "Bar: 2 µm" in page

    user.viewer.layers[0].metadata[HEADER] = Header(deconvolved="DECON3D")
    user.click(dock, "Judge")
    user.finish(dock.runner)
    assert "already deconvolved" in dock.message.value
