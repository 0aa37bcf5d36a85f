"""Settings of the solvers and of the background correction."""

from typing import Literal

from pydantic import Field

from napari_delad.settings.base import Settings, Stored


class FastSettings(Settings):
    """The fast solver."""

    iterations: int = Field(
        16,
        ge=1,
        le=100_000,
        title="Solver iterations",
        description="Iterations of the fast solver; up to three times as many before a refinement. "
        "More help with long camera shakes at very low noise.",
    )
    refinement: int | None = Field(
        None,
        ge=0,
        le=100_000,
        title="Refinement steps",
        description="Steps with a prior on small patches that follow the fast solver. Left out, a "
        "plane gets 9, and a volume or a blind run none.",
    )
    exponent: float = Field(
        0.8,
        ge=0.3,
        le=2,
        title="Prior exponent",
        description="The p of the penalty |Fx|^p. Lower values favour crisp edges and flat areas.",
    )


class DeladSettings(Settings):
    """DELAD."""

    schedule: Literal["default", "paper"] = Field(
        "default",
        title="Schedule",
        description="'default' runs Landweber stages with trained layers. 'paper' uses the "
        "published random start, optimiser, weights and 2000 epochs (1000 with sparsity).",
    )
    landweber_stages: int = Field(
        4,
        ge=1,
        le=4,
        title="Landweber stages",
        description="How many of the trained network's stages to run.",
    )
    steps: int | None = Field(
        None,
        ge=0,
        le=100_000,
        title="DELAD steps",
        description="How many self-supervised steps to take on the image itself. Left out, the "
        "schedule decides.",
    )
    hessian: float = Field(
        1,
        ge=0,
        le=1000,
        title="Hessian weight",
        description="Scales the penalty on second and higher derivatives in DELAD's steps and the "
        "fast solver's refinement; 0 drops it.",
    )


class BackgroundSettings(Settings):
    """The background."""

    background: Literal["none", "wavelet", "wavelet-paper", "flat-field", "rolling"] = Field(
        "none",
        title="Background",
        description="'wavelet' estimates uneven light from the image and removes it; "
        "'wavelet-paper' does so to the letter of the DELAD paper; 'flat-field' divides by an "
        "image of the empty field; 'rolling' takes it from neighbouring frames or files, and so "
        "removes dust and all else that stays put.",
    )
    wavelet_levels: int = Field(
        7,
        ge=1,
        le=12,
        title="Wavelet levels",
        description="Whatever varies more slowly than 2^levels pixels counts as background.",
    )
    wavelet_rounds: int = Field(
        3,
        ge=1,
        le=50,
        title="Wavelet rounds",
        description="How often objects are cut out of the estimate before it is smoothed again.",
    )
    rolling_frames: int = Field(
        12,
        ge=2,
        le=64,
        title="Rolling frames",
        description="How many neighbouring frames make a frame's background. An object must have "
        "moved on in most of them.",
    )
    flat_file: str | None = Field(
        None, title="Flat-field file", description="An image file of the empty, lit field."
    )
    flat_pixels: Stored | None = Field(
        None, title="Flat-field pixels", description="A flat field given as an array or a layer."
    )


class HsSettings(Settings):
    """Blind deconvolution."""

    psf_size: int | None = Field(
        None,
        ge=3,
        le=255,
        title="Largest PSF (px)",
        description="An upper bound on the width of the blur. Leave it out to have it estimated.",
    )
    formula: Literal["default", "paper"] = Field(
        "default",
        title="Blind formula",
        description="'default' sets its weights from the image and also tries optical blurs. "
        "'paper' uses the published Hyperbolic-Secant update and its fixed alpha and beta.",
    )


class RlSettings(Settings):
    """Richardson-Lucy."""

    rl_iterations: int | None = Field(
        None,
        ge=1,
        le=100_000,
        title="Richardson-Lucy iterations",
        description="How many accelerated iterations to run. Left out, the count follows from the "
        "number of photons. More add little noise, because the result settles.",
    )
    camera_offset: float | None = Field(
        None,
        title="Camera offset (grey levels)",
        description="What the camera reads in the dark. Left out, it is measured.",
    )
