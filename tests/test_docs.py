import doctest
import re
import runpy
import shlex
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import napari_delad
from napari_delad import cli
from napari_delad.io.recipes import recipe_from_toml

DOCS = Path(__file__).parents[1] / "docs"


def blocks(language, page="usage.md"):
    text = (DOCS / page).read_text(encoding="utf-8")
    return re.findall(f"```{language}\n(.*?)```", text, re.DOTALL)


def test_the_settings_reference_is_current():
    page = runpy.run_path(str(DOCS / "make_settings.py"))["page"]()
    assert (DOCS / "settings.md").read_text(encoding="utf-8") == page, "run docs/make_settings.py"


def test_the_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec("\n".join(blocks("python")), namespace)
    assert namespace["result"].image.max() > namespace["image"].max()
    assert recipe_from_toml(blocks("toml")[0]).psf.radius_px == 55

    exec("\n".join(blocks("python", "psf.md")), {})

    Path("cruise").mkdir()
    Image.fromarray(np.uint8(namespace["image"][:64, :64] // 4)).save("cruise/frame.png")
    exec("\n".join(blocks("python", "batch.md")), namespace)
    assert Path("restored/frame.png").exists() and Path("result.ome.zarr").is_dir()


PACKAGE = Path(napari_delad.__file__).parent
WITH_EXAMPLES = [
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts).removesuffix(".__init__")
    for path in sorted(PACKAGE.rglob("*.py"))
    if ">>> " in path.read_text(encoding="utf-8")
]


@pytest.mark.parametrize("module", WITH_EXAMPLES)
def test_the_docstring_examples_run(module, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.testmod(import_module(module), verbose=False)
    assert attempted and not failed


def test_each_public_function_has_an_example():
    public = [getattr(napari_delad, name) for name in napari_delad.__all__]
    assert [f for f in public if not isinstance(f, type) and ">>> " not in f.__doc__] == []


def test_the_commands_are_understood():
    pages = [blocks("sh", page.name) for page in DOCS.glob("*.md")]
    lines = [line for page in pages for block in page for line in block.splitlines()]
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith("delad ")]
    assert len(commands) > 8
    assert all(cli._parser().parse_args(words[1:]).command for words in commands)
