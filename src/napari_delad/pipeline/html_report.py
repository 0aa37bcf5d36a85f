"""A result on one self-contained HTML page: pictures, measures, warnings and the methods text."""

import io
import os
from base64 import b64encode
from collections.abc import Iterator, Mapping
from dataclasses import replace
from html import escape
from math import floor, log10
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from napari_delad.errors import InputError, is_warning
from napari_delad.events import Result, outcome
from napari_delad.image import Array, Box, central_box, filled
from napari_delad.io.atomic import atomic_write
from napari_delad.io.header import Header
from napari_delad.io.images import open_image
from napari_delad.measure.diagnostics import Spectra
from napari_delad.pipeline.calibrate import calibrate
from napari_delad.pipeline.checks import Excerpt
from napari_delad.pipeline.dataset import Dataset, ImageSource, arrange, open_input
from napari_delad.pipeline.frames import Index, Stack
from napari_delad.pipeline.preview import judge_frame
from napari_delad.psf.measure import describe
from napari_delad.settings.recipe import Recipe

PLANE_SIDE, STACK_SIDE, STACK_PLANES = 1024, 384, 48  # of a larger image, the middle is shown
DECADES = 4
SHOWN_PERCENTILES = (0.05, 99.95)
STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 60em; margin: 2em auto;
       padding: 0 1em; overflow-wrap: anywhere }
h2 { border-bottom: 1px solid #ccc; margin-top: 1.5em }
.pair { display: flex; gap: 1em; margin: 1em 0 }
figure { flex: 0 1 50%; margin: 0; min-width: 0; break-inside: avoid }
figure img { display: block; width: 100%; image-rendering: pixelated }
figcaption, .aside { color: #555; font-size: 13px }
.bar { height: 4px; background: #222; margin-top: 4px }
.warning { color: #9a4b00 }
th { text-align: left; padding-right: 1.5em; white-space: nowrap; vertical-align: top }
"""
RESOLUTION = (
    "Resolution is the finest period that stands above the noise, by single-image Fourier ring "
    "correlation (after Rieger et al., Opt. Express 32, 21767, 2024). Restoring raises the "
    "contrast of detail far more than it moves this limit."
)
POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"


def save_report(
    image: ImageSource,
    result: Result | str | os.PathLike[str],
    path: str | os.PathLike[str],
    overwrite: bool = False,
) -> None:
    """Write a page with a result beside its input, its PSF, measures, warnings and methods text.

    Parameters
    ----------
    image : array_like or path
        The input of the run. Of a movie or a large frame, the middle is shown.
    result : Result or path
        What `deconvolve` returned, or a file that a run wrote.
    path : path
        The .html file to write. It holds its pictures, and needs no network.
    overwrite : bool
        Whether to replace a file that exists.

    Raises
    ------
    InputError
        If `result` is unfinished or holds no recipe, or `image` is not its input.

    Examples
    --------
    >>> from napari_delad import deconvolve, save_report
    >>> from napari_delad.samples import load_sample
    >>> image = load_sample("fluorescence").image[192:320, 192:320]
    >>> save_report(image, deconvolve(image, sigma_px=2.2, method="fast"), "report.html")
    """
    if Path(path).suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report's name, {os.fspath(path)}, must end in .html.")
    pixels, header = open_input(image)
    if not isinstance(result, Result):
        result = _read_result(Path(result), pixels)
    title = Path(image).name if isinstance(image, str | os.PathLike) else ""
    write_report(Path(path), pixels, result, header or Header(), title, overwrite)


def write_report(
    path: Path, source: Any, result: Result, header: Header, title: str, overwrite: bool
) -> None:
    """Write the page for an input that is open. `header` names the channels and gives the steps."""
    with atomic_write(path, overwrite) as scratch:
        page = _page(source, result, header, title)
        scratch.write_text(page, encoding="utf-8", errors="replace")


def _read_result(path: Path, source: Any) -> Result:
    """Open a stored result. Its PSF is made again from its recipe, or found again in `source`."""
    pixels, header = open_image(path)
    if (recipe := header.recipe) is None:
        raise InputError(f"{path} holds no recipe, so it is not a finished result of delad.")
    _check_is_input(source, pixels, recipe)
    dataset = arrange(source, recipe.changed(background="none"))
    psf = None if recipe.method == "hs" else dataset.known_psf(recipe)
    if psf is None:
        psf = outcome(calibrate(arrange(source, recipe), recipe))[0].psf
    warnings = recipe.record.warnings if recipe.record else ()
    return Result(pixels, psf, (), recipe, warnings)  # type: ignore[arg-type]  # it is lazy


def _page(source: Any, result: Result, header: Header, title: str) -> str:
    methods, recipe = result.methods_text(), result.recipe
    _check_is_input(source, result.image, recipe)
    assert recipe.axes is not None
    box = _shown_box(source.shape, recipe)
    before, after = np.asarray(source[box]), np.asarray(result.image[box])
    shown = f"{' x '.join(map(str, source.shape))} pixels ({recipe.axes})."
    if before.shape != source.shape:
        spans = zip(recipe.axes, box, source.shape, strict=True)
        cut = [f"{axis} {s.start} to {s.stop - 1}" for axis, s, n in spans if s.stop - s.start < n]
        shown += f" Pictures and measures are of the middle: {', '.join(cut)}."
    title = f"Deconvolution of {title}" if title else "Deconvolution report"
    parts = [
        '<!DOCTYPE html><html lang="en"><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{POLICY}">',
        '<meta name="viewport" content="width=device-width">',
        f"{_tag('title', title)}<style>{STYLE}</style>{_tag('h1', title)}{_tag('p', shown)}",
        _tag("h2", "Warnings"),
        *(_tag("p", note, "warning") for note in result.warnings),
        "" if result.warnings else _tag("p", "None." if recipe.record else "Not recorded."),
        _tag("h2", "Methods") + _tag("p", methods),
    ]
    # A flat field is that of the whole frame, so the middle is judged as it came in.
    cropped = before.shape != source.shape and recipe.ground.background == "flat-field"
    dataset = arrange(before, recipe.changed(background="none") if cropped else recipe)
    names = header.channel_names or ()
    steps = recipe.psf.pixel_um or header.pixel_um, recipe.psf.z_step_um or header.z_step_um
    for position, channel in enumerate(dataset.channels):
        if channel.passes_through or channel.blank:
            continue
        name = f"Channel {channel.number}" if len(dataset.channels) > 1 else "Before and after"
        name += f", {'RGB'[position % 3]}" if dataset.stack.dyes else ""
        name += f": {names[position]}" if len(names) == len(dataset.channels) else ""
        index = channel.raw.indices[len(channel.raw.indices) // 2]
        parts += [_tag("h2", name), *_channel(dataset, index, after, result, steps, not cropped)]
    if notes := [_tag("li", note) for note in result.notes if not is_warning(note)]:
        parts += [_tag("h2", "Notes"), "<ul>", *notes, "</ul>"]
    return "\n".join([*parts, "</html>"])


def _check_is_input(source: Any, restored: Any, recipe: Recipe) -> None:
    if source.shape != restored.shape:
        raise InputError(f"The result has shape {restored.shape}, and the input {source.shape}.")
    if recipe.image is not None and not Excerpt(source).is_image_of(recipe):
        raise InputError("The result was made from another image. Give the input of its run.")


def _shown_box(shape: tuple[int, ...], recipe: Recipe) -> Box:
    axes = recipe.axes or ""
    side = STACK_SIDE if "Z" in axes else PLANE_SIDE
    frames = recipe.ground.rolling_frames + 1 if recipe.ground.background == "rolling" else 1
    most = {"T": frames, "Z": STACK_PLANES, "Y": side, "X": side}
    lengths = [min(most.get(axis, n), n) for axis, n in zip(axes, shape, strict=True)]
    starts = (central_box([n], k)[0].start for n, k in zip(shape, lengths, strict=True))
    return tuple(slice(start, start + k) for start, k in zip(starts, lengths, strict=True))


def _channel(
    dataset: Dataset,
    index: Index,
    after: Array,
    result: Result,
    steps_um: tuple[float | None, float | None],
    with_residual: bool,
) -> Iterator[str]:
    """Yield the pictures, measures and plot of the channel that holds the frame at `index`."""
    stack, optics, channel = dataset.stack, result.recipe.psf, dataset.channel_of(index)
    pixel_um, z_step_um = steps_um
    aspect = z_step_um / pixel_um if z_step_um and pixel_um else 1
    frames = {"Before": _volume(stack, index), "After": _volume(replace(stack, image=after), index)}
    plane = int(frames["After"].std((1, 2)).argmax())
    row = int(frames["After"].std((0, 2)).argmax())
    views: dict[str, tuple[Any, float]] = {"XY": (plane, 1)}
    if len(frames["After"]) > 1:
        views = {f"XY at plane {plane}": (plane, 1), f"XZ at row {row}": (np.s_[:, row], aspect)}
    for view, (cut, stretch) in views.items():
        yield '<div class="pair">'
        for when, frame in frames.items():
            low, high = np.percentile(frame[cut], SHOWN_PERCENTILES)
            span = " to ".join(f"{float(f'{level:.4g}'):g}" for level in (low, high))
            caption = f"{when}, {view}. Grey levels {span}."
            yield _figure((frame[cut] - low) / ((high - low) or 1), caption, pixel_um, stretch)
        yield "</div>"

    judgement = judge_frame(dataset, after, result.psf, index, None)
    psf = dataset.psf_of(channel, result.psf)
    measures = judgement.measures(pixel_um, z_step_um)
    if not with_residual:
        measures = {name: value for name, value in measures.items() if "esolution" in name}
    measures["PSF"] = describe(psf, optics.of_channel(channel.number))
    measures |= {"Verdict": judgement.verdict} if with_residual else {}
    yield _table(measures) + _tag("p", RESOLUTION, "aside")

    cuts = {"XY": (psf, 1.0)}
    if psf.ndim == 3:
        z, y, _ = np.unravel_index(psf.argmax(), psf.shape)
        cuts = {"XY": (psf[z], 1), "XZ": (psf[:, y], aspect)}
    yield '<div class="pair">'
    for view, (values, stretch) in cuts.items():
        shades = 1 + np.log10(np.maximum(values / psf.max(), 10.0**-DECADES)) / DECADES
        yield _figure(shades, f"PSF, {view}, over {DECADES} decades.", pixel_um, stretch)
    yield _spectra(judgement.spectra, pixel_um) + "</div>"


def _volume(stack: Stack, index: Index) -> Array:
    """Return a frame with all the planes of its z-stack, even if they were restored one by one."""
    if "Z" in stack.axes and not stack.volumes:
        stack, index = replace(stack, volumes=True), index[:-1]
    grey = filled(stack.grey(index))
    return grey.reshape(-1, *grey.shape[-2:])


def _tag(name: str, text: str, style: str = "") -> str:
    attribute = f' class="{style}"' if style else ""
    return f"<{name}{attribute}>{escape(text)}</{name}>"


def _table(rows: Mapping[str, str]) -> str:
    cells = (f"<tr>{_tag('th', name)}{_tag('td', value)}</tr>" for name, value in rows.items())
    return f"<table>{''.join(cells)}</table>"


def _data_url(kind: str, content: bytes) -> str:
    return f"data:{kind};base64,{b64encode(content).decode()}"


def _figure(shades: Array, caption: str, pixel_um: float | None, stretch: float) -> str:
    """Show a plane that runs from 0 to 1 over a scale bar. Its rows are `stretch` pixels high."""
    picture = io.BytesIO()
    Image.fromarray(np.rint(255 * shades.clip(0, 1)).astype(np.uint8)).save(picture, "PNG")
    rows, columns = shades.shape
    width = columns * (pixel_um or 1)
    decade = 10.0 ** floor(log10(width / 3))
    bar = max(length for length in (decade, 2 * decade, 5 * decade) if length <= width / 2.999)
    return (
        f'<figure><img alt="{escape(caption)}" style="aspect-ratio: {columns} / {rows * stretch:g}"'
        f' src="{_data_url("image/png", picture.getvalue())}">'
        f'<div class="bar" style="width: {bar / width:.2%}"></div>'
        + _tag("figcaption", f"{caption} Bar: {bar:g} {'µm' if pixel_um else 'px'}.")
        + "</figure>"
    )


def _spectra(spectra: Spectra, pixel_um: float | None) -> str:
    """Plot the power spectra, with links that save the picture and its numbers."""
    label, cycles = spectra.frequencies(pixel_um)
    powers = np.array(spectra[1:])
    if len(cycles) < 2 or not (powers > 0).all():
        return ""
    low, high = floor(np.log10(powers.min())), floor(np.log10(powers.max())) + 1
    left, right, top, bottom = 60, 390, 30, 270
    x = left + (right - left) * cycles / cycles[-1]

    def height(decades: Any) -> Any:
        return bottom - (bottom - top) * (decades - low) / (high - low)

    def text(across: float, down: float, words: str, more: str = 'text-anchor="middle"') -> str:
        return f'<text x="{across:.0f}" y="{down:.0f}" {more}>{words}</text>'

    svg = [
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 410 315" font-family="sans-serif" '
        f'font-size="13"><path d="M{left} {top}V{bottom}H{right}" fill="none" stroke="#555"/>',
        text((left + right) / 2, bottom + 38, label),
        text(-(top + bottom) / 2, 12, "power", 'text-anchor="middle" transform="rotate(-90)"'),
    ]
    for share in np.linspace(0, 1, 5):
        svg.append(text(left + (right - left) * share, bottom + 17, f"{cycles[-1] * share:.3g}"))
    for decade in range(low, high + 1, 1 + (high - low) // 7):
        svg.append(text(left - 6, height(decade) + 4, f"1e{decade}", 'text-anchor="end"'))
    curves = zip(("before", "after"), ("#e08a2e", "#2e9be0"), powers, strict=True)
    for number, (name, colour, power) in enumerate(curves):
        points = " ".join(map("{:.1f},{:.1f}".format, x, height(np.log10(power))))
        svg.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        svg.append(text(left + 70 * number, top - 12, name, f'fill="{colour}"'))
    picture = _data_url("image/svg+xml", "".join([*svg, "</svg>"]).encode())
    rows = [f"{label},before,after", *map("{:.6g},{:.6g},{:.6g}".format, cycles, *powers)]
    numbers = _data_url("text/csv", "\n".join(rows).encode("utf-8-sig"))
    return (
        f'<figure><img alt="Power spectra" src="{picture}"><figcaption>Power spectra. Save the '
        f'<a download="spectra.svg" href="{picture}">picture</a> or the '
        f'<a download="spectra.csv" href="{numbers}">numbers</a>.</figcaption></figure>'
    )
