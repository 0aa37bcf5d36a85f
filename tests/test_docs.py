import re
import runpy
from pathlib import Path

from napari_delad.io.recipes import recipe_from_toml

DOCS = Path(__file__).parents[1] / "docs"


def blocks(language):
    text = (DOCS / "usage.md").read_text(encoding="utf-8")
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
