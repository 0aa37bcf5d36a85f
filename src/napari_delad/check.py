"""`delad check`: compare each method on this machine's GPU with the CPU, and time both."""

from collections.abc import Callable, Iterator
from time import perf_counter

import torch

from napari_delad.device import choose_device
from napari_delad.pipeline.device_check import TOLERANCE_DB, Case, smallest_case
from napari_delad.samples import load_sample
from napari_delad.samples.fluorescence import simulate_volume

STACK_SHAPE = (24, 96, 128)


def cases() -> Iterator[tuple[str, Case]]:
    """Yield a simulated image for each solver, each kind of blur and each fit."""
    yield "the test of device 'auto'", smallest_case()
    image, truth, recipe = load_sample("fluorescence")
    for method in ("delad", "fast", "rl"):
        yield f"plane, {method}", Case(image, truth, {"recipe": recipe, "method": method})
    yield "plane, blind", Case(image[128:384, 128:384], truth[128:384, 128:384], {})
    image, truth, _ = load_sample("plankton")
    yield "plankton, radius fitted", Case(image, truth, {"preset": "edof"})
    image, truth, recipe = simulate_volume(0, STACK_SHAPE, spherical=0.6)
    yield "stack, rl", Case(image, truth, {"recipe": recipe})
    yield "stack, aberrations fitted", Case(image, truth, {"recipe": recipe, "spherical": None})
    yield "stack, blur by depth", Case(image, truth, {"recipe": recipe, "n_sample": 1.47})


def check(name: str, say: Callable[[str], None]) -> bool:
    """Say a line for each case. Return whether the device agrees with the CPU on all of them."""
    device, agrees = choose_device(name).type, True
    title = torch.cuda.get_device_name() if device == "cuda" else device
    say(f"torch {torch.__version__}, {torch.get_num_threads()} CPU threads, device: {title}")
    for label, case in cases():
        expected, seconds = _timed(case, "cpu")
        line = f"{label:27}{expected:6.2f} dB {seconds:6.2f} s on the CPU"
        if device != "cpu":
            try:
                case.psnr(device)  # the first run loads the GPU's kernels
                found, seconds = _timed(case, device)
                alike = abs(found - expected) <= TOLERANCE_DB
                line += f"  {found - expected:+6.2f} dB {seconds:6.2f} s on {device}"
            except (RuntimeError, NotImplementedError) as error:
                alike, line = False, f"{line}  {str(error).strip().splitlines()[0]}"
            agrees, line = agrees and alike, line + "  FAILED" * (not alike)
        say(line)
    if device == "cpu":
        say("No GPU was tried." + " torch finds none." * (name == "auto"))
    elif agrees:
        say(f"The {device} device agrees with the CPU within {TOLERANCE_DB} dB.")
    else:
        say(f"The {device} device differs from the CPU. Set the device to 'cpu'.")
    return agrees


def _timed(case: Case, device: str) -> tuple[float, float]:
    start = perf_counter()
    return case.psnr(device), perf_counter() - start
