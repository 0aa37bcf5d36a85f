"""Print the named benchmarks, or all but the slow `paper` and `gigabytes`, as Markdown tables."""

import sys
from importlib import import_module

from benchmarks.report import Row

USUAL = [
    "specimens",
    "edof",
    "nonblind",
    "noise",
    "blind",
    "fitting",
    "volumes",
    "aberrations",
    "beads",
    "resolution",
    "cruise",
    "plankton_objects",
    "tiling",
    "docks",
    "board",
]

if __name__ == "__main__":
    for name in sys.argv[1:] or USUAL:
        module = import_module(f"benchmarks.{name}")
        columns = getattr(module, "COLUMNS", Row._fields)
        print(f"\n## {name}\n\n| {' | '.join(columns)} |\n{'|---' * len(columns)}|", flush=True)
        for row in module.rows():
            print("| " + " | ".join(row) + " |", flush=True)
