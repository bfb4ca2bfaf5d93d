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

    workers = min(8, len(os.sched_getaffinity(0)) // 2)  # A job keeps two cores busy.
    if torch.cuda.is_available():
        gpu = torch.cuda.get_device_properties(0)
        where = f"over NCCL on one {gpu.name}"
        workers = min(workers, gpu.total_memory // 2**33)  # Each rank holds a CUDA context.
    else:
        where = "over gloo: this torch finds no GPU, so nothing of CUDA or NCCL is checked"
    print(f"torch {torch.__version__}, {where}", flush=True)
    os.chdir(HERE)
    code = pytest.main(["-n", str(workers or 1), "--maxschedchunk=1", *sys.argv[1:]])
    print(f"The checks ran {where}.")
    sys.exit(code)


if __name__ == "__main__":
    main()
