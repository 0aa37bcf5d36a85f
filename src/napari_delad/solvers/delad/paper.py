"""DELAD as Chobola et al. published it: an untrained network, fitted to the one image.

    x(k) = sigmoid(C_k relu(x(k-1) + gamma H'(y - H x(k-1)) + m_k)),  k = 1, 2, 3
    x    = sigmoid(C_4 [x(1), x(2), x(3)])

RMSprop minimises ``1 - SSIM(H x, y) + psi1 Hessian(x) + psi2 sparsity(x)`` over x(0), the three m
and the four layers C, from a random start. For speed, the backward pass is written out.
"""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from itertools import count, product
from math import prod

import torch
from torch import Tensor

from napari_delad.model.data_terms import SSIM
from napari_delad.model.operators import Operator
from napari_delad.model.priors import Hessian, Prior, Sparsity
from napari_delad.solvers.descent import Objective
from napari_delad.solvers.postprocess import clip_to_bounds, match_contrast
from napari_delad.solvers.problem import Iterate, Problem

PHASE = "DELAD"
GAMMA, STAGES = 0.8, 3
# The scene levels that the last sigmoid spans. The paper is silent on this; keeping the data off
# its flat ends, and off zero where SSIM's luminance term is stiff, is worth about 2 dB.
LOW, SPAN = -1.5, 3.0
PIXELS_IN_THE_PAPER = 255**2  # its Hessian is a sum over these, beside a mean SSIM
ROUNDING = 1e-6
DECAY, MEMORY, EPSILON = 0.2, 0.99, 1e-8
CACHED_PIXELS = 2**19  # on a CPU, all taps visit a block this large before the next is read

sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
relu_backward = torch.ops.aten.threshold_backward.grad_input


class Stencil:
    """``out[i] += sum_t weights[t] x[i + offset_t]`` on two fixed buffers, and its gradients.

    This one-channel 3x3 or 3x3x3 layer is several times as fast as conv2d on a CPU. It treats the
    grid as one long row, so rows run into each other at their ends, outside the observed window.
    """

    def __init__(self, x: Tensor, out: Tensor) -> None:
        size, shifts = x.numel(), offsets(x.shape)
        block = CACHED_PIXELS if x.device.type == "cpu" else size
        self._blocks = []
        for start in range(0, size, block):
            taps = []
            for shift in shifts:
                first = max(start, -shift)
                length = max(min(start + block, size, size - shift) - first, 0)
                source = x.view(-1)[first + shift : first + shift + length]
                taps.append((source, out.view(-1)[first : first + length]))
            self._blocks.append(taps)

    def add(self, weights: Sequence[Tensor]) -> None:
        for taps in self._blocks:
            for (x, out), weight in zip(taps, weights, strict=True):
                out.addcmul_(x, weight)

    def add_transposed(self, weights: Sequence[Tensor]) -> None:
        """Carry a gradient held in `out` back, adding it to `x`."""
        for taps in self._blocks:
            for (x, out), weight in zip(taps, weights, strict=True):
                x.addcmul_(out, weight)

    def weight_gradient(self) -> Tensor:
        """The gradient of the weights, with the layer's input in `x` and a gradient in `out`."""
        dots = [torch.dot(x, out) for taps in self._blocks for x, out in taps]
        return torch.stack(dots).view(len(self._blocks), -1).sum(0)


def offsets(grid: Sequence[int]) -> list[int]:
    """Where a pixel and its neighbours lie in the one long row."""
    strides = [prod(grid[axis + 1 :]) for axis in range(len(grid))]
    return [
        sum(step * stride for step, stride in zip(steps, strides, strict=True))
        for steps in product((-1, 0, 1), repeat=len(grid))
    ]


class Network:
    """Parameters, activations and gradients, all in buffers that are allocated once."""

    def __init__(self, blur: Operator, y: Tensor) -> None:
        """`y` covers the blur's grid."""
        self.blur, taps = blur, 3**y.ndim
        self._pull = GAMMA * blur.adjoint(y)

        self.images = y.new_zeros(1 + STAGES, *y.shape)
        """x(0), m_1, m_2 and m_3."""
        self.layers = y.new_zeros(2 * STAGES, taps + 1)
        """Taps and bias of C_1..C_3, then of C_4's three inputs, whose biases add up."""
        self.gradients = torch.zeros_like(self.images), torch.zeros_like(self.layers)
        self._image_grads, self._layer_grads = self.gradients[0].unbind(), self.gradients[1]
        self._taps = [row[:-1].unbind() for row in self.layers]

        self.stages = list(y.new_empty(STAGES, *y.shape))
        self.output = torch.empty_like(y)
        self._rectified = list(y.new_empty(STAGES, *y.shape))
        self._merge_grad, self._stage_grad = y.new_empty(2, *y.shape)
        self._convolve = list(map(Stencil, self._rectified, self.stages))
        self._merge = [Stencil(stage, self.output) for stage in self.stages]
        self._convolve_back = [Stencil(grad, self._stage_grad) for grad in self._image_grads[1:]]
        self._merge_back = Stencil(self._stage_grad, self._merge_grad)
        self._convolve_learn = [Stencil(x, self._stage_grad) for x in self._rectified]
        self._merge_learn = [Stencil(stage, self._merge_grad) for stage in self.stages]

    def forward(self) -> Tensor:
        x = self.images[0]
        self.output.copy_(self.layers[STAGES:, -1].sum())
        for k in range(STAGES):
            z = torch.sub(x, self.blur.normal(x), alpha=GAMMA, out=self._rectified[k])
            z.add_(self._pull).add_(self.images[k + 1]).relu_()
            x = self.stages[k].copy_(self.layers[k, -1])
            self._convolve[k].add(self._taps[k])
            x.sigmoid_()
            self._merge[k].add(self._taps[STAGES + k])
        return self.output.sigmoid_()

    def backward(self, output_grad: Tensor) -> None:
        """Fill `gradients` with those of `images` and `layers`, after `forward`."""
        sigmoid_backward(output_grad, self.output, grad_input=self._merge_grad)
        self._layer_grads[STAGES:, -1] = self._merge_grad.sum()
        grad = self._stage_grad.zero_()
        for k in reversed(range(STAGES)):
            self._layer_grads[STAGES + k, :-1] = self._merge_learn[k].weight_gradient()
            self._merge_back.add_transposed(self._taps[STAGES + k])
            sigmoid_backward(grad, self.stages[k], grad_input=grad)
            self._layer_grads[k, :-1] = self._convolve_learn[k].weight_gradient()
            self._layer_grads[k, -1] = grad.sum()
            correction_grad = self._image_grads[k + 1].zero_()
            self._convolve_back[k].add_transposed(self._taps[k])
            relu_backward(correction_grad, self._rectified[k], 0, grad_input=correction_grad)
            earlier = grad if k else self._image_grads[0]
            torch.sub(correction_grad, self.blur.normal(correction_grad), alpha=GAMMA, out=earlier)

    def start_at_random(self) -> None:
        """The paper's start: uniform images, and layers as torch initialises them."""
        generator = torch.Generator().manual_seed(0)
        self.images.copy_(torch.rand(self.images.shape, generator=generator))
        self.layers.copy_(2 * torch.rand(self.layers.shape, generator=generator) - 1)
        fan_in = self.layers.shape[1] - 1
        self.layers[:STAGES] /= fan_in**0.5
        self.layers[STAGES:] /= (STAGES * fan_in) ** 0.5


def restore(problem: Problem, steps: int | None = None) -> Iterator[Iterate]:
    """Yield iterates for as long as asked; the planned end is the first with a progress of 1."""
    blur, pixels, settings = problem.blur, problem.observed.numel(), problem.regularisation
    # The paper has one schedule for its benchmarks, and one with sparsity for EDOF images.
    epochs, first_rate, milestones, psi1 = (
        (1000, 5e-3, [700], 3e-6) if settings.sparsity else (2000, 0.05, [1000, 1500], 1e-6)
    )
    steps = epochs if steps is None else steps
    y = (blur.extended(problem.observed) - LOW) / SPAN
    network = Network(blur, y)
    network.start_at_random()
    psi1 *= PIXELS_IN_THE_PAPER * settings.strength * settings.hessian
    priors: list[Prior] = [Hessian(y, psi1, ROUNDING)]
    if psi2 := 0.2 * settings.strength * settings.sparsity:
        priors.append(Sparsity(y.new_full((), psi2), (problem.empty_level - LOW) / SPAN, ROUNDING))
    objective = Objective(blur, SSIM(y, problem.observation.mask(blur), 0.01**2, 0.03**2), priors)
    unknowns = [network.images, network.layers]
    mean_squares = [torch.zeros_like(unknown) for unknown in unknowns]

    def loss() -> float:
        gradient()
        return float(objective.value(network.output)) / pixels

    def scene() -> Tensor:
        return clip_to_bounds(problem, (network.output * SPAN).add_(LOW))

    def stages() -> list[Tensor]:
        return [match_contrast(problem, stage) for stage in network.stages]

    for step in count():
        gradient = cache(partial(objective.gradient, network.forward()))
        progress = 1.0 if step >= steps else step / steps
        if progress < 1:
            gradient()  # the next step needs it anyway, so asking for the loss costs little
        yield Iterate(PHASE, progress, loss, scene, stages, {"steps": step})
        network.backward(gradient().div_(pixels))
        rate = first_rate * DECAY ** sum(step >= milestone for milestone in milestones)
        for unknown, grad, mean_square in zip(
            unknowns, network.gradients, mean_squares, strict=True
        ):
            mean_square.mul_(MEMORY).addcmul_(grad, grad, value=1 - MEMORY)
            unknown.addcdiv_(grad, mean_square.sqrt().add_(EPSILON), value=-rate)
