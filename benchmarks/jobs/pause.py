"""`pause.py SAVER GB TENSORS [STEP_SECONDS]`: a Trainer job whose saves take that many gigabytes.

SAVER is `trainer` for Trainer's own saves, or one of `PEERS`, which is then given the tensors of
the model and the optimizer at the same steps. It prints seconds: the median pause of the later
saves, the first save's pause, and the whole training until its last save is written.
"""

import atexit
import contextlib
import importlib
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainerCallback, TrainingArguments

SAVER, TENSORS = sys.argv[1], int(sys.argv[3])
PARAMETERS = int(float(sys.argv[2]) * 1e9 / 12)  # with Adam's state
STEP_SECONDS = float(sys.argv[4]) if sys.argv[4:] else 0.5
SAVE_STEPS, SAVES = 6, 5


class Model(torch.nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.weights = torch.nn.ParameterList(map(torch.rand, [PARAMETERS // TENSORS] * TENSORS))

    def forward(self, x: torch.Tensor) -> dict[str, torch.Tensor]:
        time.sleep(STEP_SECONDS)  # A device's work. The optimizer's is real.
        return {"loss": torch.stack([weight.sum() for weight in self.weights]).sum() * x.sum()}


class Copy:
    """The limit: a copy into memory that is kept, and nothing else."""

    def __init__(self) -> None:
        self.kept: list[torch.Tensor] = []

    def save(self, step: int, state: dict[str, Any]) -> None:
        moments = state["optimizer"]["state"].values()
        tensors = [*state["model"].values(), *(t for each in moments for t in each.values())]
        self.kept = self.kept or [torch.empty(t.shape, pin_memory=t.is_cuda) for t in tensors]
        for kept, tensor in zip(self.kept, tensors):
            kept.copy_(tensor, non_blocking=True)
        if torch.cuda.is_available():
            torch.cuda.synchronize()

    def wait(self) -> None:
        pass


class Dcp:
    def __init__(self) -> None:
        import torch.distributed.checkpoint as dcp

        self.dcp, self.future = dcp, None

    def save(self, step: int, state: dict[str, Any]) -> None:
        self.future = self.dcp.async_save(state, checkpoint_id=f"out/{step}")

    def wait(self) -> None:
        if self.future:
            self.future.result()


class DLRover:
    def __init__(self) -> None:
        ddp = importlib.import_module("dlrover.trainer.torch.flash_checkpoint.ddp")
        self.checkpointer, self.step = ddp.DdpCheckpointer("out"), 0
        atexit.register(Path("/dev/shm/ckpt_shm_0").unlink, missing_ok=True)  # It would stay.

    def save(self, step: int, state: dict[str, Any]) -> None:
        self.checkpointer.save_checkpoint(step, state)
        self.step = step

    def wait(self) -> None:
        """It would skip a save that comes too early. Its own wait looks only every 3 s."""
        while self.step:
            with contextlib.suppress(FileNotFoundError):
                if Path("out/dlrover_latest.txt").read_text() == str(self.step):
                    return
            time.sleep(0.01)


PEERS = {"copy": Copy, "dcp": Dcp, "dlrover": DLRover}


class Clock(TrainerCallback):  # type: ignore[misc]
    """A pause lasts from the end of a step that saves to the start of the next."""

    def __init__(self, peer: Any) -> None:
        self.peer, self.ended = peer, 0.0
        self.pauses: list[float] = []

    def on_step_end(self, args: Any, state: Any, *_: Any, **given: Any) -> None:
        if state.global_step % SAVE_STEPS == 0:
            if torch.cuda.is_available():
                torch.cuda.synchronize()
            self.ended = time.perf_counter()
            if self.peer:
                self.peer.wait()
                parts = {name: given[name].state_dict() for name in ("model", "optimizer")}
                self.peer.save(state.global_step, parts)

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if self.ended:
            self.pauses.append(time.perf_counter() - self.ended)
            self.ended = 0.0


clock = Clock(PEERS[SAVER]() if SAVER in PEERS else None)
arguments = TrainingArguments(
    "out",
    max_steps=SAVE_STEPS * SAVES,
    save_strategy="no" if clock.peer else "steps",
    save_steps=SAVE_STEPS,
    logging_strategy="no",
    max_grad_norm=0,
    per_device_train_batch_size=1,
    use_cpu=not torch.cuda.is_available(),
    report_to=[],
    disable_tqdm=True,
)
data = [{"x": torch.ones(1)}] * SAVE_STEPS * SAVES
trainer = Trainer(Model(), arguments, train_dataset=data, callbacks=[clock])
began = time.perf_counter()
trainer.train()
if clock.peer:
    clock.peer.wait()
print("result", statistics.median(clock.pauses[1:]), clock.pauses[0], time.perf_counter() - began)
