"""Fit a pupil's Zernike terms to a stack, together with the scene.

A scene cannot be negative, so a stack is explained best by the PSF that blurred it. While
Richardson-Lucy descends on the Poisson deviance D in the scene x, the terms a descend on it too:

    g_j = -dD/da_j = Re sum_k conj(J_j X) R        J_j = dH/da_j
    v <- mu v + gain (1 + 2.3 mu) G^-1 g           a <- a + v

X and R are the spectra of x and of the relative residual, and G is the Gauss-Newton matrix. Three
things keep the estimate from settling short of the truth:

- A shift of the PSF only moves the scene, so the part of J that is a shift is projected out.
- A sharper PSF can follow more of the noise. So g takes only a share of the part of J that
  changes the modulus of H.
- The scene soon absorbs what is left of the PSF's error. So it starts anew in each round.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import prod

import numpy as np
import torch
from torch import Tensor

from napari_delad.image import Array
from napari_delad.model.data_terms import Poisson
from napari_delad.model.operators import Convolution, Operator, Slabs, squared
from napari_delad.psf.measure import Core
from napari_delad.solvers.problem import fitted
from napari_delad.solvers.richardson_lucy import PARAMETERS as RL_PARAMETERS
from napari_delad.solvers.richardson_lucy import RichardsonLucy

DIFFERENCE_RAD = 0.02  # the step from which J is taken
LONGEST_STEP_RAD = 0.05
RENEW_EVERY = 10  # iterations for which H follows J, before it is simulated anew
HELD_OUT = 0.2  # the share of the voxels that a comparison of PSFs holds out
PASSED = 2e-4  # the |H| under which a frequency takes no part


@dataclass(frozen=True)
class Parameters:
    """training/aberrations.py fits those that are no counts."""

    iterations: int = 25
    """Of Richardson-Lucy, in a round or in a comparison of two PSFs."""
    warm_up: int = 6
    """Iterations before the terms begin to move."""
    gain: float = 0.3
    momentum: float = 0.85
    damping: float = 0.2
    """Levenberg's, on astigmatism and coma, as a share of G for spherical aberration."""
    modulus_share: float = 0.5
    """How much of the change in modulus counts."""
    haze_frequency: float = 0.1
    """In radians a pixel. Lower lateral frequencies hold the haze from outside the region."""
    contrast: float = 0.67
    """The least `Core.contrast` that Richardson-Lucy is told, which slows its fine changes."""


PARAMETERS = Parameters(**fitted("aberrations"))


def fit_round(
    data: Poisson,
    simulate: Callable[[Array], Array],
    terms: Array,
    core: Core,
    parameters: Parameters = PARAMETERS,
) -> Iterator[Array]:
    """Yield the terms after each iteration of one round. `simulate` gives the PSF for any terms."""
    y = data.observation.y
    blur = _Recording(y.new_tensor(simulate(terms)), y.shape, tight=True)
    solver = _solver(blur, data, replace(core, contrast=max(core.contrast, parameters.contrast)))
    blur.otf = blur.otf.contiguous()
    support = blur.support = (squared(blur.otf).flatten() > PASSED**2).nonzero()[:, 0]
    axes = [*map(torch.fft.fftfreq, blur.grid[:2]), torch.fft.rfftfreq(blur.grid[2])]
    k = 2 * torch.pi * torch.cartesian_prod(*axes).to(y).T[:, support]
    lateral = k[1].square() + k[2].square()
    band = lateral / (lateral + parameters.haze_frequency**2)
    parseval = band * (1 + (k[2] > 0)) / prod(blur.grid)

    def transfer(terms: Array) -> Tensor:
        return blur.transfer(y.new_tensor(simulate(terms))).flatten()[support]

    for _ in range(parameters.warm_up):
        solver.step()
        yield terms

    h, count = blur.otf.flatten()[support], len(terms)
    by_terms = [(transfer(terms + DIFFERENCE_RAD * e) - h) / DIFFERENCE_RAD for e in np.eye(count)]
    j = torch.cat([torch.stack(by_terms), -1j * k * h])
    deviation = blur.on_window(h * blur.scene).clamp_(min=0).add_(data.pedestal).sqrt_()
    images = torch.stack([blur.on_window(row * blur.scene * band.sqrt()) / deviation for row in j])
    gauss_newton = (images.flatten(1) @ images.flatten(1).T).cpu().numpy().astype(float)
    shifts = np.linalg.lstsq(gauss_newton[count:, count:], gauss_newton[count:, :count])[0]
    reduced = gauss_newton[:count, :count] - gauss_newton[:count, count:] @ shifts
    others = np.arange(count) > 0
    inverse = np.linalg.pinv(reduced + parameters.damping * reduced[0, 0] * np.diag(others))
    j = j[:count] - y.new_tensor(shifts.T).to(j.dtype) @ j[count:]
    tested = j - (1 - parameters.modulus_share) * h * (j * h.conj()).real / squared(h)
    j, tested = (torch.view_as_real(each).flatten(1) for each in (j, tested))

    start, v = terms, np.zeros(count)
    for done in range(parameters.iterations - parameters.warm_up):
        solver.step()
        g = tested @ torch.view_as_real(blur.residual * blur.scene.conj() * parseval).flatten()
        mu = min(done / (done + 3), parameters.momentum)
        v = mu * v + parameters.gain * (1 + 2.3 * mu) * inverse @ g.cpu().numpy()
        v = np.nan_to_num(v).clip(-LONGEST_STEP_RAD, LONGEST_STEP_RAD)
        terms = terms + v
        if done % RENEW_EVERY == RENEW_EVERY - 1:
            h = transfer(terms) * torch.exp(1j * (y.new_tensor(shifts @ (terms - start)) @ k))
        else:
            h = h + torch.view_as_complex((y.new_tensor(v) @ j).view(-1, 2))
        blur.otf.view(-1)[support] = h
        yield terms


def misfit(
    blur: Operator, data: Poisson, core: Core, parameters: Parameters = PARAMETERS
) -> Tensor:
    """Return each voxel's part in what a blur leaves unexplained, beside the noise.

    That is ``(y - H x)^2 / (H x + p)`` for the x that Richardson-Lucy finds while some voxels are
    held out. A sharper PSF follows more of the noise, which lowers the error on the other voxels by
    as much as it raises it on those. So the two kinds count half each.
    """
    seen = data.observation
    held_out = seen.y.new_tensor(np.random.default_rng(0).random(seen.y.shape)) < HELD_OUT
    missing = held_out if seen.missing is None else held_out | seen.missing
    rest = Poisson(replace(seen, missing=missing), data.dark_level, data.pedestal)
    solver = _solver(blur, rest, core)
    for _ in range(parameters.iterations):
        solver.step()
    scene = solver.u.new_zeros(blur.grid)
    scene[solver.blur.planes] = solver.u.square()
    b = blur.forward(scene)[blur.window].clamp_(min=0)
    errors = seen.excess(b + data.dark_level).square_().div_(b + data.pedestal)
    return errors.mul_(torch.where(held_out, 0.5 / HELD_OUT, 0.5 / (1 - HELD_OUT)))


def _solver(blur: Operator, data: Poisson, core: Core) -> RichardsonLucy:
    return RichardsonLucy(Slabs(blur), data, [], core, replace(RL_PARAMETERS, costed_steps=0))


class _Recording(Convolution):
    """Keeps X and R on the frequencies of the `support`, as Richardson-Lucy passes them through."""

    support: Tensor | None = None
    scene: Tensor
    residual: Tensor

    def across_planes(self, spectra: Tensor, wanted: slice, adjoint: bool) -> None:
        spectrum = torch.fft.fft(spectra, dim=0)
        if self.support is not None:
            setattr(self, "residual" if adjoint else "scene", spectrum.flatten()[self.support])
        spectrum.mul_(self.otf.conj() if adjoint else self.otf)
        spectra[wanted] = torch.fft.ifft(spectrum, dim=0)[wanted]

    def on_window(self, values: Tensor) -> Tensor:
        """Return the observed part of the array whose spectrum has these values on the support."""
        spectrum = torch.zeros_like(self.otf)
        spectrum.view(-1)[self.support] = values
        return self.ifft(spectrum)[self.window]
