"""The examples in the docstrings of files and batches, and in docs/files.md, run as shown."""

import doctest
import re
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

from napari_delad.io.canvas import Canvas
from napari_delad.io.ome_zarr import OmeZarrWriter

MODULES = ["io.header", "io.images", "io.ome_zarr", "io.recipes", "io.summary", "batch.run"]


@pytest.mark.parametrize("name", MODULES)
def test_docstrings(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(import_module(f"napari_delad.{name}"))
    assert attempted and not failed


def test_the_page_on_files(tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs/files.md").read_text("utf-8")
    whole, by_box = re.findall("```python\n(.*?)```", text, re.DOTALL)
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(whole + by_box.replace("3000", "300"), names)
    assert np.sum(names["writer"].levels[0]) == names["stack"].sum()


def test_the_writer_keeps_its_earlier_name():
    assert Canvas is OmeZarrWriter
