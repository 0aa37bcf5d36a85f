"""The `delad` command. Heavy imports wait until a command needs them, so that help is instant."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from napari_delad.errors import InputError
from napari_delad.io.snippets import flag
from napari_delad.settings.base import Settings
from napari_delad.settings.presets import PRESETS
from napari_delad.settings.recipe import FIELDS, SECTIONS, Recipe


def main(arguments: Sequence[str] | None = None) -> int:
    options = vars(_parser().parse_args(arguments))
    try:
        return int(options.pop("command")(**options))
    except InputError as error:
        print(f"delad: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("delad: interrupted.", file=sys.stderr)
        return 130


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("delad", description="Deconvolve microscopy images.")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("demo", help="open napari on a plankton sample").set_defaults(command=_demo)

    run = commands.add_parser("run", help="restore image files, without napari", allow_abbrev=False)
    run.set_defaults(command=_run)
    run.add_argument("inputs", nargs="+", type=Path, metavar="INPUT", help="image files")
    run.add_argument(
        "-o",
        "--output",
        type=Path,
        required=True,
        help="a .tif or .zarr file for one input, and a folder for several",
    )
    run.add_argument("--psf", type=Path, metavar="FILE", help="an image file of the PSF")
    run.add_argument("--recipe", type=Path, metavar="FILE.toml", help="saved settings")
    run.add_argument("--preset", choices=PRESETS, help="overrides the recipe; flags override both")
    run.add_argument("--overwrite", action="store_true", help="replace earlier outputs")
    models: list[type[Settings]] = [Recipe, *SECTIONS.values()]
    for model in models:
        group = run.add_argument_group(str(model.__doc__).rstrip("."))
        for name in model.model_fields:
            if name in FIELDS:
                group.add_argument(flag(name), default=argparse.SUPPRESS, **_as_flag(name))
    return parser


def _as_flag(name: str) -> dict[str, Any]:
    field = FIELDS[name]
    default = "" if field.default is None else f" Default: {field.default}."
    described: dict[str, Any] = {"help": f"{field.description}{default}".replace("%", "%%")}
    if get_origin(field.annotation) is Literal:
        return described | {"choices": get_args(field.annotation)}
    several = any(get_origin(option) is tuple for option in get_args(field.annotation))
    return described | {"metavar": "VALUE", "nargs": "+" if several else None}


def _demo() -> int:
    # torch comes first: on Windows it is reported to fail when loaded after Qt.
    import napari_delad.pipeline.api  # noqa: F401
    from napari_delad.gui.demo import run_demo

    run_demo()
    return 0


def _run(
    inputs: list[Path],
    output: Path,
    psf: Path | None,
    recipe: Path | None,
    preset: str | None,
    overwrite: bool,
    **settings: Any,
) -> int:
    from tqdm import tqdm

    from napari_delad.pipeline.batch import plan_outputs, restore_file

    if psf is not None:
        settings["psf_file"] = psf
    for name in {"psf_file", "flat_file"} & settings.keys():
        settings[name] = str(Path(settings[name]).absolute())
    tasks, failed = plan_outputs(inputs, output, recipe, preset, settings), 0
    style = "{percentage:3.0f}% {bar} {elapsed} gone, {remaining} left"
    with tqdm(total=len(tasks), bar_format=style, disable=None, leave=False) as bar:
        for done, task in enumerate(tasks):
            try:
                for progress, notes in restore_file(task, overwrite):
                    bar.update(done + progress - bar.n)
                    if progress == 1:
                        bar.write(" ".join([f"{task.source} -> {task.target}", *notes]))
            except InputError as error:
                failed += 1
                bar.write(f"delad: {task.source}: {error}", sys.stderr)
    return int(failed > 0)
