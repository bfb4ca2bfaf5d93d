"""Runs the checks in this folder, and says on what. Its arguments go to pytest."""

import importlib.util
import os
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).resolve().parent


def main():
    needed = {name: name for name in ("torch", "transformers", "accelerate")}
    needed["xdist"] = "pytest-xdist"
    if missing := [name for module, name in needed.items() if not importlib.util.find_spec(module)]:
        sys.exit(f"{sys.executable} lacks {', '.join(missing)}. Install that, or set PYTHON.")
    import torch

    if torch.cuda.is_available():
        where = f"over NCCL on one {torch.cuda.get_device_name()}"
    else:
        where = "over gloo: this torch finds no GPU, so nothing of CUDA or NCCL is checked"
    print(f"torch {torch.__version__}, {where}", flush=True)
    # A job keeps two cores busy, and each of its ranks holds a CUDA context.
    workers = max(1, min(6, len(os.sched_getaffinity(0)) // 2))
    os.chdir(HERE)
    code = pytest.main(["-n", str(workers), "--maxschedchunk=1", *sys.argv[1:]])
    print(f"The checks ran {where}.")
    sys.exit(code)


if __name__ == "__main__":
    main()
