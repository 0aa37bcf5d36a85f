"""The optimisation that the networks share."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from napari_delad.solvers.delad.network import STAGES, WEIGHTS, Inputs, Kind, LandweberNetwork

EARLIER_STAGES = 0.05
RATE, DECAY, MOMENTUM = 2e-3, 0.02, 0.95
Batch = tuple[Inputs, Callable[[Tensor], Tensor]]
"""The inputs, and what gives the stages' error at each pixel, over one that is good enough."""


def periodic_step(y: Tensor, otf: Tensor) -> Callable[[Tensor, Tensor], Tensor]:
    """The Landweber step for crops that are periodic and observed everywhere."""
    data, passed = torch.fft.rfft2(y) * otf.conj(), otf.abs().square()

    def step(x: Tensor, damping: Tensor) -> Tensor:
        return torch.fft.irfft2((data - passed * torch.fft.rfft2(x)) * (1 / (passed + damping)))

    return step


@torch.no_grad()
def muon_step(kernels: list[Tensor], momentum: Tensor, rate: float) -> None:
    """Step along the orthogonalised momentum (Jordan et al. 2024).

    torch's own Muon computes in bfloat16, which many processors only emulate.
    """
    gradients = torch.stack([kernel.grad.flatten(1) for kernel in kernels])
    x = gradients.lerp(momentum.lerp_(gradients, 1 - MOMENTUM), MOMENTUM)
    x /= x.norm(dim=(1, 2), keepdim=True) + 1e-12
    for _ in range(5):
        gram = x @ x.mT
        x = 3.4445 * x + (2.0315 * gram @ gram - 4.775 * gram) @ x
    for kernel, direction in zip(kernels, x * 0.2 * x.shape[2] ** 0.5, strict=True):
        kernel.mul_(1 - rate * DECAY).sub_(direction.view_as(kernel), alpha=rate)


def train(kind: Kind, next_batch: Callable[[], Batch], steps: int) -> None:
    """Minimise the logarithm of each crop's squared error, and write the weights."""
    torch.manual_seed(0)
    network = LandweberNetwork(kind)
    with torch.no_grad():
        for k, layer in enumerate(network.layers):
            layer.exit.weight.mul_(0.05)
            for parameter in (*layer.gains.parameters(), layer.damping.weight):
                parameter.zero_()
            layer.damping.bias.copy_(torch.tensor([-2.0, -0.5, -2.0]) + min(k, 1))

    def by_stage() -> Tensor:
        inputs, errors = next_batch()
        return errors(torch.stack(list(network(inputs)))).mean((2, 3)).log1p().mean(1)

    optimise(network, kind, by_stage, torch.tensor([EARLIER_STAGES] * (STAGES - 1) + [1]), steps)


def optimise(
    network: torch.nn.Module, name: str, losses: Callable[[], Tensor], shares: Tensor, steps: int
) -> None:
    """Minimise the sum of the `losses` times their `shares`, and write the weights as they go."""
    every = list(network.parameters())
    kernels = [p for p in every if p.ndim == 4 and p.shape[0] == p.shape[1]]
    others = [p for p in every if not any(p is kernel for kernel in kernels)]
    momentum = torch.zeros(len(kernels), *kernels[0].flatten(1).shape)
    adam, recent = torch.optim.Adam(others, RATE, (0.9, 0.99), fused=True), []
    for number in range(1, steps + 1):
        network.zero_grad()
        ((parts := losses()) @ shares).backward()
        torch.nn.utils.clip_grad_norm_(every, 1, error_if_nonfinite=True)
        rate = adam.param_groups[0]["lr"] = RATE * min(number / 200, 1 - (number - 1) / steps)
        adam.step()
        muon_step(kernels, momentum, rate)
        recent.append(parts.detach())
        if number % 500 == 0 or number == steps:
            print(number, torch.stack(recent).mean(0).numpy().round(4), flush=True)
            recent.clear()
            state = {n: v.numpy().astype(np.float16) for n, v in network.state_dict().items()}
            np.savez(WEIGHTS / f"{name}.npz", **state)
