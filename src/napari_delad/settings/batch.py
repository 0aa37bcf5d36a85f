"""How objects are found, and how a batch is run and written. These are no part of a recipe."""

from typing import Literal, Self

from pydantic import Field, model_validator

from napari_delad.settings.base import Settings


class ObjectSettings(Settings):
    """What counts as an object."""

    cut: float | None = Field(
        None,
        gt=0,
        title="Cut (grey levels)",
        description="How far under the background an object begins. Left out, it is 10 on an "
        "8-bit scale, and in proportion on any other.",
    )
    min_area_px: int = Field(
        15,
        ge=1,
        title="Least area (px)",
        description="Objects of fewer pixels are left out.",
    )
    gap_px: int = Field(
        2,
        ge=0,
        le=100,
        title="Bridge gaps (px)",
        description="Parts with at most this many pixels between them are one object.",
    )


class BatchSettings(ObjectSettings):
    """Batches."""

    overwrite: bool = Field(
        False,
        title="Replace earlier outputs",
        description="Make earlier outputs again, bar those of a run that was cut short. An "
        "input is never replaced.",
    )
    format: Literal["tif", "zarr", "png"] = Field(
        "tif",
        title="Format",
        description="For an output folder: OME-TIFF, OME-Zarr, or PNG for single planes.",
    )
    dtype: Literal["auto", "float32", "uint16", "uint8"] = Field(
        "auto",
        title="Type",
        description="Integers are rounded and clipped, never rescaled. 'auto' is float32, or for "
        "PNG as many bits as the input has.",
    )
    fit: Literal["auto", "once", "each"] = Field(
        "auto",
        title="Fit blur and strength",
        description="'once' measures a few files and treats all like files of a folder the same. "
        "'auto' does so with the EDOF PSF or a rolling background. Otherwise it shares only the "
        "aberrations that are fitted to stacks.",
    )
    measure: bool = Field(
        False,
        title="Measure objects",
        description="List the dark objects of all frames in one table, delad-objects.csv.",
    )
    ecotaxa: bool = Field(
        False,
        title="Export for EcoTaxa",
        description="Measure the objects, and also write their raw and restored crops with the "
        "table to delad-ecotaxa.zip.",
    )
    workers: int = Field(
        0,
        ge=0,
        le=1024,
        title="Worker processes",
        description="Start a dask cluster of this many processes on this machine; 0 starts none.",
    )
    scheduler: str | None = Field(
        None,
        title="Scheduler",
        description="The address of a running dask scheduler, such as tcp://10.0.0.5:8786. Its "
        "workers must see the files under the same paths.",
    )

    @property
    def measures(self) -> bool:
        return self.measure or self.ecotaxa

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if self.workers and self.scheduler:
            raise ValueError("Give a number of workers or a scheduler's address, not both.")
        return self
