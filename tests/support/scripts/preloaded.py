"""Records what it was started as, trains, and fails once on the last rank."""

import os
import random
import sys

import numpy
import torch
from datasets.fingerprint import generate_random_fingerprint
from transformers import Trainer

assert Trainer
draws = [random.random(), numpy.random.rand(), torch.rand(1).item()]
draws.append(generate_random_fingerprint())
main = {name: str(value) for name, value in vars().items() if name in ("__name__", "__file__")}

import trainer  # noqa: E402
from common import RANK, record, was_preloaded  # noqa: E402

if sys.argv[1] == "fail" and (RANK, os.environ["LAUNCH_SAFE_ATTEMPT"]) == (1, "0"):
    raise ValueError("planted")
forked = was_preloaded()
record(draws=draws, main=main, forked=forked, weights=trainer.run(sys.argv[2])["weights"])
