"""The base class of all settings, its error messages, and the reading of typed values."""

import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from typing import Annotated, Any, Self, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    PlainSerializer,
    PlainValidator,
    TypeAdapter,
    ValidationError,
)
from pydantic.fields import FieldInfo

from napari_delad.errors import InputError
from napari_delad.image import StoredArray

# What is wrong with a value, for each of pydantic's types of error.
COMPLAINTS = {
    "float_parsing": "is not a number such as 0.13 or 1500",
    "float_type": "is not a number",
    "finite_number": "is not a finite number",
    "int_parsing": "is not a whole number such as 1500",
    "int_type": "is not a whole number",
    "int_from_float": "is not a whole number",
    "greater_than": "must be above {gt:g}",
    "greater_than_equal": "must be at least {ge:g}",
    "less_than_equal": "must be at most {le:g}",
    "literal_error": "must be {expected}",
    "tuple_type": "must be a list of values",
    "extra_forbidden": "is not a setting of this section",
}


def _store(value: Any) -> StoredArray:
    if isinstance(value, StoredArray):
        return value
    return StoredArray.from_text(value) if isinstance(value, str) else StoredArray(value)


Stored = Annotated[
    StoredArray, PlainValidator(_store), PlainSerializer(StoredArray.to_text, when_used="json")
]


class Settings(BaseModel):
    """A frozen group of settings."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, defer_build=True)

    @classmethod
    def checked(cls, values: dict[str, Any]) -> Self:
        """Build the settings, or raise an `InputError` that names each bad value."""
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise InputError(" ".join(dict.fromkeys(map(_plain, error.errors())))) from None


def accepts(field: FieldInfo, value: Any) -> bool:
    """Whether `value` has the type and the range of a setting."""
    try:
        _adapter(field).validate_python(value)
    except ValidationError:
        return False
    return True


@cache
def _adapter(field: FieldInfo) -> TypeAdapter[Any]:
    return TypeAdapter(field.rebuild_annotation(), config=ConfigDict(allow_inf_nan=False))


def _plain(problem: Mapping[str, Any]) -> str:
    if problem["type"] == "value_error":
        return str(problem["ctx"]["error"])
    name = next(part for part in reversed(problem["loc"]) if isinstance(part, str))
    stated = f"{name} = {repr(problem['input'])[:60]}"
    if problem["type"] not in COMPLAINTS:
        return f"{stated}: {problem['msg']}."
    return f"{stated} {COMPLAINTS[problem['type']].format(**problem.get('ctx', {}))}."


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
