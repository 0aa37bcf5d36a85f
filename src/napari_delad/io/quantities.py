"""Numbers as files state them, turned into the units of a header."""

from math import isclose, isfinite

UM_PER_UNIT = {
    spelling: size
    for size, spellings in {
        1e-6: "pm picometer",
        1e-4: "å angstrom",
        1e-3: "nm nanometer nanometre",
        # The micro sign, the Greek mu, and the escapes that ImageJ writes for them.
        1.0: "um \u00b5m \u03bcm \\u00b5m \\u03bcm micron micrometer micrometre",
        1e3: "mm millimeter millimetre",
        1e4: "cm centimeter centimetre",
        25400.0: "in inch inches",
        1e6: "m meter metre",
    }.items()
    for spelling in spellings.split()
}
SECONDS_PER_UNIT = {
    spelling: size
    for size, spellings in {
        1e-6: "us \u00b5s \u03bcs microsecond",
        1e-3: "ms msec millisecond",
        1.0: "s sec second",
        60.0: "min minute",
        3600.0: "h hr hour",
    }.items()
    for spelling in spellings.split()
}
SCREEN_DPI = (72, 96)


def positive(value: str | float | None) -> float | None:
    """Files write zero, NaN or words for what they do not know."""
    try:
        number = float(value or 0)
    except ValueError:
        return None
    return number if isfinite(number) and number > 0 else None


def rounded(value: str | float | None) -> float | None:
    """Without the dust of binary fractions, as in an NA of 1.4000000000000001."""
    number = positive(value)
    return number and float(f"{number:.7g}")


def micrometres(value: str | float | None, unit: str | None) -> float | None:
    size = _converted(value, unit, UM_PER_UNIT)
    if size and any(isclose(size, UM_PER_UNIT["in"] / dpi, rel_tol=1e-3) for dpi in SCREEN_DPI):
        return None
    return size


def seconds(value: str | float | None, unit: str | None) -> float | None:
    return _converted(value, unit, SECONDS_PER_UNIT)


def _converted(
    value: str | float | None, unit: str | None, units: dict[str, float]
) -> float | None:
    name = (unit or "").strip().lower()
    number, factor = positive(value), units.get(name) or units.get(name.removesuffix("s"))
    return number * factor if number and factor else None
