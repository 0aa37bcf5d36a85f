"""The network of Chobola et al., with its backward pass written out.

    x(k) = sigmoid(C_k relu(x(k-1) + gamma H'(y - H x(k-1)) + m_k)),  k = 1, 2, 3
    x    = sigmoid(C_4 [x(1), x(2), x(3)])

The unknowns are x(0), the three m and the four layers C, each with a bias.
"""

import torch
from torch import Tensor

from napari_delad.engines.blur import Blur, squared
from napari_delad.engines.delad.stencil import Stencil

GAMMA = 0.8
STAGES = 3

sigmoid_backward = torch.ops.aten.sigmoid_backward.grad_input
relu_backward = torch.ops.aten.threshold_backward.grad_input


class Network:
    """Parameters, activations and gradients, all in buffers that are allocated once."""

    def __init__(self, blur: Blur, y: Tensor) -> None:
        """`y` covers the blur's grid, which makes a Landweber step a single filtering."""
        self.blur, taps = blur, 3**y.ndim
        self._kept = (1 - GAMMA * squared(blur.otf)).to(blur.otf.dtype)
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
            torch.add(self._landweber(x), self.images[k + 1], out=self._rectified[k]).relu_()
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
            earlier = self.blur.filtered(correction_grad, self._kept)
            (grad if k else self._image_grads[0]).copy_(earlier)

    def start_at_random(self) -> None:
        """The paper's start: uniform images, and layers as torch initialises them."""
        generator = torch.Generator().manual_seed(0)
        self.images.copy_(torch.rand(self.images.shape, generator=generator))
        self.layers.copy_(2 * torch.rand(self.layers.shape, generator=generator) - 1)
        fan_in = self.layers.shape[1] - 1
        self.layers[:STAGES] /= fan_in**0.5
        self.layers[STAGES:] /= (STAGES * fan_in) ** 0.5

    def _landweber(self, x: Tensor) -> Tensor:
        return self.blur.filtered(x, self._kept).add_(self._pull)
