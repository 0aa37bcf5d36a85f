"""Settings as they stand in a form: as typed, and so not always valid."""

from collections.abc import Mapping
from typing import Any

from psygnal import Signal
from pydantic.fields import FieldInfo

from napari_delad.settings.recipe import Origin


class Sheet:
    changed = Signal()

    def __init__(self, fields: Mapping[str, FieldInfo]) -> None:
        self.fields = fields
        self.values: dict[str, Any] = {name: field.default for name, field in fields.items()}
        self.origins: dict[str, Origin] = {}

    def set(self, origin: Origin = "typed", /, **values: Any) -> None:
        """A value of None clears the setting."""
        for name, value in values.items():
            self.values[name] = self.fields[name].default if value is None else value
            self.origins[name] = "assumed" if value is None else origin
        self.changed.emit()

    def origin(self, name: str) -> Origin:
        return self.origins.get(name, "assumed")

    def guess(self, name: str) -> str:
        """What will be assumed for a setting that is left empty, if that is known."""
        return ""
