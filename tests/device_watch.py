"""A pretend GPU: it follows which CPU tensors would live on a device, and what that would cost."""

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

WAITING = {"item", "tolist", "__float__", "__int__", "__index__", "__bool__", "cpu"}
SIZED_BY_CONTENT = {"nonzero", "argwhere", "masked_select", "unique", "bincount"}
CROSSING = {"to", "copy_"}
HOST = torch.device("cpu", 0)  # what `device` says of the others, to tell them from the plain "cpu"


def on_device(tensor):
    """A network's parameters move with it."""
    return getattr(tensor, "on_device", False) or isinstance(tensor, torch.nn.Parameter)


class DeviceWatch(TorchFunctionMode):
    """Fails on what a CUDA or Apple GPU would refuse, and lists the `transfers` that it waits for.

    A tensor is on the device if it was made with `device`, or from a tensor that is.
    """

    def __init__(self):
        super().__init__()
        self.transfers = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        name, kwargs = function.__name__, kwargs or {}
        given = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        result, there = function(*args, **kwargs), any(map(on_device, given))
        if isinstance(result, torch.device) and given and not there:
            return HOST
        if there:
            assert name not in ("numpy", "__array__"), "NumPy cannot read a device"
            assert not name.startswith("linalg_") or name == "linalg_vector_norm", name
            stray = [x for x in given if x.ndim and not on_device(x)]
            assert name in CROSSING or not stray, f"{name} mixes the host and the device"
            masked = name.endswith("etitem__") and any(x.dtype == torch.bool for x in given[1:])
            if stray or masked or name in WAITING | SIZED_BY_CONTENT | {"new_tensor"}:
                self.transfers.append(name)
        if name == "to" and not there and isinstance(args[1], torch.device | str):
            self.transfers.append(name)
            there = True
        if name in ("to", "cpu"):
            result = result.clone()
        if (there and name != "cpu") or kwargs.get("device") not in (None, HOST):
            for tensor in (x for x in tree_leaves(result) if isinstance(x, Tensor)):
                assert tensor.dtype not in (torch.float64, torch.complex128), f"{name} is double"
                tensor.on_device = True
        return result
