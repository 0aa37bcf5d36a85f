"""The restoration methods. Each is a generator of `Iterate` records."""

import os
from pathlib import Path

# Each FFT returns new memory, and on a large frame its page faults take a third of the time. With
# this set before its first allocation, torch asks Linux for huge pages, as NumPy does by itself.
if Path("/sys/kernel/mm/transparent_hugepage").exists():
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
