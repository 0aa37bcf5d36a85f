"""The defaults on real specimens, and on small inputs with the defects of real acquisitions.

The suites and their scores are defined by the scripts in the folder `tools` beside the data.
"""

import io
import sys
from collections.abc import Iterator
from contextlib import redirect_stdout
from importlib import import_module
from types import ModuleType

import numpy as np
from scipy import ndimage

from benchmarks.cases import DATA
from benchmarks.report import Row

TARGETS = {
    "planes": "30.2 dB; -0.3 dB",
    "exposures": "28.0 dB; 0 dB",
    "stacks": "32.6 dB",
    "aberrated": "32.5 dB",
    "plankton": "30.5 dB, 98%, 1; 22 dB",
}
SIGMAS = np.arange(0, 4.01, 0.25)


def tool(name: str) -> ModuleType:
    if (folder := str(DATA.parent / "tools")) not in sys.path:
        sys.path.append(folder)
    return import_module(name)


def rows() -> Iterator[Row]:
    specimens, data = tool("specimens"), DATA / "specimens"
    for suite, target in TARGETS.items():
        with redirect_stdout(io.StringIO()):
            scores = specimens.report(suite, data=data)
        column = {name: np.array([row[name] for row in scores]) for name in scores[0]}
        decibels, gains = column["dB"], column["gain"]
        measured = f"{decibels.mean():.2f} dB, from {(decibels - gains).mean():.2f}"
        if suite == "planes":
            lead = decibels - [_best_gaussian(case) for case in specimens.planes(data)]
            measured += f"; at least {lead.min():+.2f} dB over the best Gaussian filter"
        elif suite == "plankton":
            measured += (
                f", {column['found %'].mean():.1f}% found, {column['false'].mean():.1f} false"
            )
            measured += f"; the bloom {decibels[list(specimens.WATERS).index('bloom')]:.2f} dB"
        else:
            measured += f"; at least {gains.min():+.2f} dB over the input"
        yield Row(suite, measured, target)
    for name, check in tool("defects").CHECKS.items():
        holds, figure = check(data)
        yield Row(name.replace("_", " "), f"{'holds' if holds else 'fails'}: {figure}", "holds")


def _best_gaussian(case) -> float:
    filtered = (ndimage.gaussian_filter(case.image.astype(float), sigma) for sigma in SIGMAS)
    return max(tool("specimens").psnr(image, case)["dB"] for image in filtered)
