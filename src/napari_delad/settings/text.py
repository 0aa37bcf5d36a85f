"""Read a setting's value from what a user types into a form or on a command line."""

import re
from contextlib import suppress
from typing import Any, get_args, get_origin

from pydantic.fields import FieldInfo

from napari_delad.settings.base import accepts


def is_list(field: FieldInfo) -> bool:
    return any(get_origin(option) is tuple for option in get_args(field.annotation))


def from_text(field: FieldInfo, text: str) -> Any:
    """Return a number or a tuple if `text` reads as one, and else the text for the model to check.

    A comma may be a decimal mark. In a list it may also part the values.
    """
    if not is_list(field):
        numeric = {int, float} & {field.annotation, *get_args(field.annotation)}
        return _number(field, text.strip()) if numeric else text
    values: list[Any] = []
    for word in re.split(r",?[\s;]+|,$", text.strip()):
        parts = tuple(_number(field, part) for part in word.split(",") if part)
        decimal = _number(field, word, listed=True)
        values += parts if accepts(field, parts) or isinstance(decimal, str) else [decimal]
    return tuple(values)


def _number(field: FieldInfo, text: str, listed: bool = False) -> float | str:
    """Text such as 1,500 stays text if the setting could be 1500."""
    grouped = re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", text)
    if grouped and not listed and accepts(field, float(text.replace(",", ""))):
        return text
    with suppress(ValueError):
        return float(text.replace(",", "."))
    return text
