"""What a rank sees, without what is meant to differ from `accelerate launch`."""

from harness import STUB_FOLDER

# docs/reference.md lists these. The others are set by the shell, Slurm and mpirun for each job.
INTENDED = (
    "LAUNCH_SAFE_",
    "_LAUNCH_SAFE_",
    "TORCHELASTIC_ERROR_FILE",
    "TORCHELASTIC_SIGNALS_TO_HANDLE",
    "WANDB_",
)


NOT_OURS = ("SLURM", "SRUN_")


def view(record):
    env = {
        k: v for k, v in record["env"].items() if not k.startswith(INTENDED + NOT_OURS) and k != "_"
    }
    path = [
        entry for entry in env.pop("PYTHONPATH", "").split(":") if entry not in ("", STUB_FOLDER)
    ]
    return {
        "env": env,
        "PYTHONPATH": path,
        "command": record["command"][1:],
        "path": record["path"],
    }
