"""How a batch is run and written. These are no part of a recipe."""

from typing import Literal, Self

from pydantic import Field, model_validator

from napari_delad.settings.base import Settings


class BatchSettings(Settings):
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
        "'auto' does so with the EDOF PSF or a rolling background.",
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

    @model_validator(mode="after")
    def _one_cluster(self) -> Self:
        if self.workers and self.scheduler:
            raise ValueError("Give a number of workers or a scheduler's address, not both.")
        return self
