"""Trains with no checkpoint and saves the model: finishing.py OUT [crash] [lora] [lose] [pause]

With `crash`, the first attempt fails after that, as in a long evaluation. With `lose`, it first
overwrites the model. With `pause`, a callback stops the training halfway.
"""

import hashlib
import os
import sys
from pathlib import Path

from trainings import RANK, finish, make_trainer

out, attempt = Path(sys.argv[1]), os.environ["LAUNCH_SAFE_ATTEMPT"]
settings = {"max_steps": 4, "save_strategy": "no", "lora": "lora" in sys.argv}
if "pause" in sys.argv:
    settings |= {"save_strategy": "steps", "save_only_model": True, "until": 2}
trainer = make_trainer(f"{out.name}-{attempt}", out=str(out), **settings)
finish(trainer)
if "lora" in sys.argv:
    trainer.model.save_pretrained(out)
else:
    trainer.save_model()
trainer.accelerator.wait_for_everyone()
if RANK == 0:
    (path,) = out.glob("*.safetensors")
    Path(f"{out.name}-{attempt}.written").write_text(hashlib.sha256(path.read_bytes()).hexdigest())
    if "crash" in sys.argv and attempt == "0":
        if "lose" in sys.argv:
            path.write_bytes(path.read_bytes()[::-1])
        raise ValueError("planted")
