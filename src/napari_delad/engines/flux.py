"""Keep each object's light, which a floor under the scene would otherwise add to."""

from torch import Tensor

from napari_delad.engines.blur import Blur

SMOOTHINGS = 2
LARGEST_GAIN = 1000  # the FFT's rounding of a larger one would show all over the frame


def local_gain(blur: Blur, excess: Tensor, light: Tensor) -> Tensor:
    """The factor on a scene that takes away the `excess` of its blurred `light` over the observed.

    It is a Richardson-Lucy step, on smoothed data so that the noise does not come back.
    """
    ratio = _smoothed(excess).div_(_smoothed(light).clamp_(min=1e-7)).clamp_(-LARGEST_GAIN, 1)
    return blur.adjoint(blur.held(_smoothed(ratio))).neg_().add_(1)


def _smoothed(x: Tensor) -> Tensor:
    """Let each pixel give a quarter to either neighbour, in place. No light leaves at the edges."""
    for axis in list(range(x.ndim)) * SMOOTHINGS:
        flow = x.diff(dim=axis)
        x.narrow(axis, 0, flow.shape[axis]).add_(flow, alpha=0.25)
        x.narrow(axis, 1, flow.shape[axis]).sub_(flow, alpha=0.25)
    return x
