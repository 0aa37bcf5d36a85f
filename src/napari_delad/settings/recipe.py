"""The recipe: all that is needed, beside the image, to reproduce a result."""

import re
from difflib import get_close_matches
from typing import Any, Literal, Self

from pydantic import Field, field_validator
from pydantic.fields import FieldInfo

from napari_delad.errors import InputError
from napari_delad.image import AXIS_ROLES
from napari_delad.settings.base import Settings
from napari_delad.settings.hs import HsSettings
from napari_delad.settings.methods import BackgroundSettings, DeladSettings, FastSettings
from napari_delad.settings.psf import PsfSettings
from napari_delad.settings.rl import RlSettings

Objects = Literal["auto", "bright", "dark"]
SECTIONS: dict[str, type[Settings]] = {
    "psf": PsfSettings,
    "ground": BackgroundSettings,
    "fast": FastSettings,
    "delad": DeladSettings,
    "hs": HsSettings,
    "rl": RlSettings,
}


class Recipe(Settings):
    """General settings."""

    method: Literal["auto", "delad", "fast", "hs", "rl"] = Field(
        "auto",
        title="Method",
        description="'auto' is Richardson-Lucy ('rl') for fluorescence with photon noise, DELAD "
        "for other planes, the fast solver for other volumes, and blind HS when there is no PSF. "
        "Without a PSF, the others use the one that HS finds; with a PSF, 'hs' refines it.",
    )
    strength: float = Field(
        1,
        ge=0.001,
        le=1000,
        title="Strength",
        description="Scales the regularisation chosen from the noise. Higher is smoother; lower is "
        "sharper and noisier.",
    )
    sparsity: float = Field(
        0,
        ge=0,
        le=1000,
        title="Sparsity",
        description="Set it to 1 for separate objects on an empty ground: it clears the haze "
        "between them. 0 turns it off.",
    )
    objects: Objects = Field(
        "auto",
        title="Objects",
        description="Whether objects are brighter or darker than the ground. It matters for the "
        "background and for sparsity.",
    )
    noise: float | None = Field(
        None,
        gt=0,
        title="Noise (grey levels)",
        description="The standard deviation of the noise. Left out, it is measured.",
    )
    axes: str | None = Field(
        None,
        title="Axes",
        description="A letter for each axis: T time, C channel, Z depth, Y, X and S colour. Left "
        "out, the PSF's dimensions are the last ones.",
    )
    stacks: Literal["volume", "planes"] = Field(
        "volume",
        title="Restore Z as",
        description="Whether a z-stack is one volume, when the PSF can be 3D, or separate planes.",
    )
    device: Literal["auto", "cpu", "cuda", "mps"] = Field(
        "auto",
        title="Device",
        description="Where to compute. 'auto' takes a CUDA or Apple GPU if there is one.",
    )
    memory_gb: float | None = Field(
        None,
        ge=0.001,
        le=1e5,
        title="Memory (GB)",
        description="The working memory of one process. A plane or volume that needs more is "
        "restored in overlapping tiles. Left out, it is half of the machine's.",
    )
    psf: PsfSettings = Field(default_factory=PsfSettings)
    ground: BackgroundSettings = Field(default_factory=BackgroundSettings)
    fast: FastSettings = Field(default_factory=FastSettings)
    delad: DeladSettings = Field(default_factory=DeladSettings)
    hs: HsSettings = Field(default_factory=HsSettings)
    rl: RlSettings = Field(default_factory=RlSettings)

    @field_validator("axes")
    @classmethod
    def _check_axes(cls, axes: str | None) -> str | None:
        if axes is None:
            return None
        axes = axes.strip().upper()
        if sorted(re.sub("[TC]", "", axes)) not in map(sorted, ("YX", "YXS", "ZYX", "ZYXS")):
            roles = ", ".join(f"{letter} {role}" for letter, role in AXIS_ROLES.items())
            raise ValueError(f"axes = {axes!r} needs one Y and one X, and may use: {roles}.")
        return axes

    @property
    def empty_ground(self) -> bool:
        """Whether objects are sparse on a ground that has been evened."""
        return self.sparsity > 0 and self.ground.background != "none"

    def flat(self) -> dict[str, Any]:
        """Return every setting under its own name, which is unique across sections."""
        return {
            name: getattr(getattr(self, section) if section else self, name)
            for name, section in _SECTION_OF.items()
        }

    def changed(self, **settings: Any) -> Self:
        """Return a copy with the named settings replaced."""
        nested: dict[str, Any] = {section: {} for section in SECTIONS}
        for name, value in (self.flat() | settings).items():
            if name not in _SECTION_OF:
                close = "".join(f" Did you mean {n}?" for n in get_close_matches(name, FIELDS, 1))
                raise InputError(f"There is no setting called {name}.{close}")
            (nested[section] if (section := _SECTION_OF[name]) else nested)[name] = value
        return self.checked(nested)

    def fitted(self, **settings: Any) -> Self:
        """Return a copy with what a run has found in its image, such as a method or a width."""
        return self.changed(**settings)

    def assumed(self, **settings: Any) -> Self:
        """Return a copy with what a run has guessed, such as the axes."""
        return self.changed(**settings)


_SECTION_OF = {name: "" for name in Recipe.model_fields if name not in SECTIONS} | {
    name: section for section, model in SECTIONS.items() for name in model.model_fields
}
FIELDS: dict[str, FieldInfo] = {
    name: SECTIONS.get(section, Recipe).model_fields[name] for name, section in _SECTION_OF.items()
}
