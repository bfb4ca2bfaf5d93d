"""Shared, private and lagging file systems for light jobs."""

import contextlib
import subprocess

from cluster import unavailable
from harness import need

SITES = {
    "shared": (0, 0),
    "lagging": (0, 0),
    "private": (0, 1),
    "mixed": (0, 1, 1),
    "no-rename": (0, 0),
    # With `FEW` at 1, these behave as jobs of more than 8 nodes do.
    "large shared": (0, 0, 0),
    "large private": (0, 1, 2),
}
BINDFS = {
    "lagging": ["-o", "negative_timeout=0.3,entry_timeout=0.3,attr_timeout=0.3"],
    "no-rename": ["--rename-deny", "-o", "entry_timeout=0,attr_timeout=0"],
}


@contextlib.contextmanager
def disks(kind, root):
    """Each node's view of its disk, and the real folders behind them."""
    real = [root / f"disk{site}" for site in SITES[kind]]
    views = [root / f"view{node}" for node in range(len(real))] if kind in BINDFS else real
    with contextlib.ExitStack() as stack:
        for source, view in zip(real, views):
            source.mkdir(exist_ok=True)
            if kind in BINDFS:
                need(not unavailable(), unavailable())
                view.mkdir()
                subprocess.run(["bindfs", *BINDFS[kind], source, view], check=True)
                stack.callback(subprocess.run, ["umount", "--lazy", view], check=True)
        yield views, sorted(set(real))
