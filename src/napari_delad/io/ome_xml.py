"""A header to and from OME-XML, schema 2016-06."""

import re
from xml.etree.ElementTree import Element, SubElement, tostring

from napari_delad.io.header import Header
from napari_delad.io.quantities import micrometres, positive, seconds
from napari_delad.io.recipes import recipe_to_toml
from napari_delad.io.record import RECIPE, RECORD, Record, read_record, with_recipe

SCHEMA = "http://www.openmicroscopy.org/Schemas/OME/2016-06"
NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def read_ome(root: Element, image: Element) -> tuple[Header, Record | None]:
    """What is said of one image, apart from its axes."""
    pixels = image.findall("{*}Pixels")[0]
    channels = pixels.findall("{*}Channel")
    settings = image.find("{*}ObjectiveSettings")
    linked = {link.get("ID") for link in image.findall("{*}AnnotationRef")}
    notes = {
        note.get("Namespace"): note.findtext("{*}Value")
        for note in root.findall("{*}StructuredAnnotations/{*}CommentAnnotation")
        if note.get("ID") in linked
    }
    header = Header(
        na=_aperture(root, settings),
        n_immersion=None if settings is None else positive(settings.get("RefractiveIndex")),
        channel_names=tuple(channel.get("Name", "") for channel in channels),
        wavelengths_nm=tuple(_emission_nm(channel) for channel in channels),
        confocal=is_confocal([channel.get("AcquisitionMode") for channel in channels]),
    ).with_steps(
        {axis: _step_um(pixels, axis) for axis in "ZYX"}
        | {"T": seconds(pixels.get("TimeIncrement"), pixels.get("TimeIncrementUnit", "s"))}
    )
    return with_recipe(header, notes.get(RECIPE)), read_record(notes.get(RECORD))


def is_confocal(modes: list[str | None]) -> bool | None:
    """True or False only if the acquisition modes of all channels agree."""
    if modes and all("Confocal" in (mode or "") for mode in modes):
        return True
    return False if set(modes) == {"WideField"} else None


def _step_um(pixels: Element, axis: str) -> float | None:
    size, unit = pixels.get(f"PhysicalSize{axis}"), pixels.get(f"PhysicalSize{axis}Unit")
    # The schema's default unit is µm, but a bare 1 is what programs write for "unknown".
    return None if unit is None and positive(size) == 1 else micrometres(size, unit or "um")


def _emission_nm(channel: Element) -> float | None:
    value, unit = channel.get("EmissionWavelength"), channel.get("EmissionWavelengthUnit", "nm")
    if unit == "nm":
        return positive(value)
    length = micrometres(value, unit)
    return length and 1000 * length


def _aperture(root: Element, settings: Element | None) -> float | None:
    objectives = [
        objective
        for objective in root.findall("{*}Instrument/{*}Objective")
        if settings is None or objective.get("ID") == settings.get("ID")
    ]
    return positive(objectives[0].get("LensNA")) if len(objectives) == 1 else None


def write_ome(header: Header, record: Record, pixel_type: str) -> bytes:
    """ASCII, as a TIFF tag must be: other characters become character references."""
    root = Element("OME", xmlns=SCHEMA, Creator="napari-delad")
    has_objective = header.na or header.n_immersion
    if has_objective:
        _add(
            _add(root, "Instrument", ID="Instrument:0"),
            "Objective",
            ID="Objective:0",
            LensNA=header.na,
        )
    image = _add(root, "Image", ID="Image:0")
    if has_objective:
        _add(image, "InstrumentRef", ID="Instrument:0")
        _add(image, "ObjectiveSettings", ID="Objective:0", RefractiveIndex=header.n_immersion)
    _add_pixels(image, header, record, pixel_type)

    notes = {RECORD: record.to_json()}
    if header.recipe is not None:
        notes[RECIPE] = recipe_to_toml(header.recipe)
    annotations = _add(root, "StructuredAnnotations")
    for number, (namespace, text) in enumerate(notes.items()):
        _add(image, "AnnotationRef", ID=f"Annotation:{number}")
        note = _add(
            annotations, "CommentAnnotation", ID=f"Annotation:{number}", Namespace=namespace
        )
        _add(note, "Value").text = NOT_XML.sub("\ufffd", text)
    body: bytes = tostring(root, encoding="us-ascii")
    return b'<?xml version="1.0" encoding="UTF-8"?>' + body


def _add_pixels(image: Element, header: Header, record: Record, pixel_type: str) -> None:
    sizes = record.stored_sizes()
    samples = sizes.pop("S", 1)
    pixels = _add(
        image,
        "Pixels",
        ID="Pixels:0",
        DimensionOrder="".join(reversed(sizes)),
        Type=pixel_type,
        Interleaved="true" if samples > 1 else None,
        **{f"Size{axis}": n * samples if axis == "C" else n for axis, n in sizes.items()},
    )
    for axis, step in header.steps().items():
        name, unit = ("TimeIncrement", "s") if axis == "T" else (f"PhysicalSize{axis}", "\u00b5m")
        pixels.attrib |= {name: str(step), f"{name}Unit": unit}
    names = dict(enumerate(header.channel_names or ()))
    wavelengths = dict(enumerate(header.wavelengths_nm or ()))
    modes = {True: "LaserScanningConfocalMicroscopy", False: "WideField", None: None}
    for number in range(sizes["C"]):
        _add(
            pixels,
            "Channel",
            ID=f"Channel:0:{number}",
            SamplesPerPixel=samples,
            Name=names.get(number),
            EmissionWavelength=wavelengths.get(number),
            AcquisitionMode=modes[header.confocal],
        )
    _add(pixels, "TiffData", IFD=0, PlaneCount=sizes["T"] * sizes["C"] * sizes["Z"])


def _add(parent: Element, tag: str, /, **attributes: object) -> Element:
    stated = {name: str(value) for name, value in attributes.items() if value is not None}
    return SubElement(
        parent, tag, {name: NOT_XML.sub("\ufffd", text) for name, text in stated.items()}
    )
