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


def compare(site, line, but=()):
    """Run `line` with nothing in the place of `SAFE`, and with launch-safe."""
    views = []
    for word in ("", "launch-safe --max-requeues 3"):
        site.run("lower_case=1 " + line.replace("SAFE", word))
        views.append([view(record) for record in site.records(clear=True)])
        for each in views[-1]:
            each["env"] = {name: value for name, value in each["env"].items() if name not in but}
    assert views[0]
    for real, ours in zip(*views):
        differing = real["env"].items() ^ ours["env"].items()
        assert not differing, differing
    assert views[1] == views[0]
