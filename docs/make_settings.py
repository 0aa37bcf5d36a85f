"""Write settings.md from the settings models."""

from pathlib import Path
from typing import Literal, get_args, get_origin

from napari_delad.settings.batch import BatchSettings
from napari_delad.settings.recipe import PRESETS, SECTIONS, Recipe

INTRODUCTION = """# Settings

<!-- Made by docs/make_settings.py. -->

Each setting is a keyword of `deconvolve`, a flag of `delad run` (`radius_px` is `--radius-px`) and
a key of a recipe file, in the section shown beside its heading.
"""
BATCHES = "These are flags of `delad run` and fields of `BatchSettings`, but no part of a recipe."
BOUNDS = {"gt": "above", "ge": "from", "le": "to"}


def allowed(field) -> str:
    if get_origin(field.annotation) is Literal:
        return ", ".join(f"`{option}`" for option in get_args(field.annotation))
    return " ".join(
        f"{word} {getattr(limit, name):g}"
        for name, word in BOUNDS.items()
        for limit in field.metadata
        if hasattr(limit, name)
    )


def page() -> str:
    lines = [INTRODUCTION]
    for section, model in [("", Recipe), *SECTIONS.items(), ("", BatchSettings)]:
        lines += [f"## {model.__doc__.rstrip('.')}" + f" `[{section}]`" * bool(section), ""]
        lines += [BATCHES, ""] * (model is BatchSettings)
        lines += ["| setting | default | values | meaning |", "|---|---|---|---|"]
        for name, field in model.model_fields.items():
            if name in SECTIONS:
                continue
            default = "" if field.default is None else f"`{field.default}`"
            meaning = f"**{field.title}.** {field.description}".replace("|", "\\|")
            lines.append(f"| `{name}` | {default} | {allowed(field)} | {meaning} |")
        lines.append("")
    lines += ["## Presets", "", "| preset | in the dock | sets |", "|---|---|---|"]
    for name, (title, settings) in PRESETS.items():
        changes = ", ".join(f"`{setting}={value!r}`" for setting, value in settings.items())
        lines.append(f"| `{name}` | {title} | {changes or 'nothing'} |")
    return "\n".join(lines) + "\n"


if __name__ == "__main__":
    Path(__file__).with_name("settings.md").write_text(page(), encoding="utf-8")
