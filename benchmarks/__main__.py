"""Print the named benchmarks, or all but the slow `paper`, as Markdown tables."""

import sys
from importlib import import_module

USUAL = ["nonblind", "noise", "blind", "fitting", "volumes", "docks"]

for name in sys.argv[1:] or USUAL:
    module = import_module(f"benchmarks.{name}")
    print(f"\n## {name}\n\n| what | measured | target |\n|---|---|---|", flush=True)
    for row in module.rows():
        print("| " + " | ".join(row) + " |", flush=True)
