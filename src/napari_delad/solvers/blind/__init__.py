"""Blind estimation of a 2D blur with the Hyperbolic-Secant prior."""

from napari_delad.solvers.blind.estimate import KernelStep, estimate_kernel

__all__ = ["KernelStep", "estimate_kernel"]
