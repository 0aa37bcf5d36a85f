"""What all settings models share."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, PlainSerializer, PlainValidator, ValidationError

from napari_delad.errors import InputError
from napari_delad.image import StoredArray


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
            problems = []
            for problem in error.errors():
                if problem["type"] == "value_error":
                    problems.append(str(problem["ctx"]["error"]))
                else:
                    name, value = problem["loc"][-1], repr(problem["input"])[:60]
                    problems.append(f"{name} = {value}: {problem['msg']}.")
            raise InputError(" ".join(problems)) from None
