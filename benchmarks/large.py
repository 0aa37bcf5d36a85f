"""Restore a 2560x2560 frame in a process of its own, for a true peak of memory."""

import json
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, wait
from typing import NamedTuple

import numpy as np
import psutil

from benchmarks.report import seconds
from napari_delad import deconvolve, simulate_psf
from napari_delad.samples import load_sample

SIDE = 2560


class Cost(NamedTuple):
    seconds: float
    gigabytes: float


def large_frame(method: str) -> Cost:
    return Cost(*json.loads(subprocess.check_output([sys.executable, "-m", __name__, method])))


def _measure(method: str) -> Cost:
    sample = load_sample("plankton").image
    psf = None if method == "hs" else simulate_psf("edof", radius_px=30)
    settings = {"psf": psf, "method": method}
    if method == "unrefined":
        settings = {"psf": psf, "method": "fast", "refinement": 0}
    elif method == "edof":
        settings = {"preset": "edof", "radius_px": 30}
    deconvolve(sample[:256, :256], **settings)
    frame = np.pad(sample, (SIDE - len(sample)) // 2, "reflect")
    # Sampled, because the operating system's own peak starts at that of the parent process.
    process, peak = psutil.Process(), 0
    with ThreadPoolExecutor(1) as thread:
        run = thread.submit(seconds, lambda: deconvolve(frame, **settings))
        while wait([run], 0.01).not_done:
            peak = max(peak, process.memory_info().rss)
    return Cost(run.result(), peak / 1e9)


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1])))
