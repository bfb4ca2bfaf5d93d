"""The batch script of `launch-safe sbatch`: the DDP template, with the user's flags and words.

The job scripts and configs that ship with the package.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from launch_safe.cluster.slurm import job
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.submit import srun
from launch_safe.submit.args import WrapperArgs
from launch_safe.submit.srun import TASK_COUNTS, SlurmFlag

_SETUP = "# Load your modules and activate your Python environment here.\n"
_LAUNCH = 'launch-safe srun -- "$@"'
_REQUEUE = "${LAUNCH_SAFE_REQUEUE:-true}"
# These say how to submit, and not what the job is. --export may also hold a token.
_SUBMISSION = "begin dependency export export-file hold parsable quiet test-only wait".split()


def _directive(flag: SlurmFlag) -> list[str]:
    """None for a value that such a line cannot hold. sbatch has it on its command line too."""
    if flag.value is None:
        return [flag.spelling]
    if not flag.value or not flag.value.isprintable() or re.search(r"""["'\\]""", flag.value):
        return []
    value = f'"{flag.value}"' if re.search(r"[\s#]", flag.value) else flag.value
    return flag._replace(value=value).words


def _directives(
    request: WrapperArgs, components: Sequence[Sequence[SlurmFlag]], requeue: bool
) -> list[str]:
    """sbatch's flags and its SBATCH_* variables both win over these lines."""
    lines = []
    for index, flags in enumerate(components):
        said = srun.values_of(flags)
        lines += ["hetjob"] if index else []
        lines += [line for flag in flags for line in _directive(flag)]
        if not said.keys() & TASK_COUNTS:
            lines.append("--ntasks-per-node=1")
        if index == 0:
            stem = os.path.splitext(os.path.basename(request.script() or ""))[0]
            name = re.sub(r"[^\w.-]", "_", stem, flags=re.ASCII) or "launch-safe"
            defaults = {"job-name": f"={name}", "open-mode": "=append"}
            defaults |= {"requeue": ""} if requeue else {}
            lines += [f"--{key}{value}" for key, value in defaults.items() if key not in said]
    return [f"#SBATCH {line}\n" for line in lines]


def render(request: WrapperArgs, env: Mapping[str, str]) -> str:
    given = srun.parse_flags("sbatch", request.flags)
    names = [flag.name for flags in given for flag in flags]
    if "wrap" in names:
        raise LaunchError("--wrap would replace the batch script. Name your script after `--`.")
    choices = ["no-requeue" if "SBATCH_NO_REQUEUE" in env else "requeue", *names]
    requeue = [name for name in choices if name.endswith("requeue")][-1] == "requeue"
    lasting = [[flag for flag in flags if flag.name not in _SUBMISSION] for flags in given]

    shebang, *lines = read_template("ddp.sbatch").splitlines(keepends=True)
    body = "".join(lines[lines.index("\n") :])
    if not requeue:
        body = body.replace(_REQUEUE, _REQUEUE.replace("true", "false"))
    own = [job.Resubmission(srun.words_of(lasting)).line() + "\n"]
    if {"export", "export-file"} & set(names) or "SBATCH_EXPORT" in env:
        own.append("export SLURM_EXPORT_ENV=ALL  # What the job has, its launchers get.\n")
    if request.setup is not None:
        own.append("set -m  # Keeps the commands below from `scancel --full --signal`.\n")
    # The user's text goes in last, and is never searched.
    before, _, rest = body.partition(_SETUP)
    between, _, after = rest.partition(_LAUNCH)
    launch = request.again("srun", [])
    head = [shebang, *_directives(request, lasting, requeue)]
    return "".join([*head, before, *own, request.setup_lines(), between, launch, after])


_PACKAGE = Path(__file__).resolve().parent.parent


def _folder() -> Path:
    """Inside the package in a wheel, and beside it in a clone."""
    inside = _PACKAGE / "templates"
    return inside if inside.is_dir() else _PACKAGE.parent / "templates"


def template_names() -> list[str]:
    return sorted(path.name for path in _folder().iterdir() if path.name[0].isalpha())


def read_template(name: str) -> str:
    """`name` may lack its ending, if that is `.sbatch` or the only one."""
    known = template_names()
    matches = [n for n in known if n in (name, f"{name}.sbatch")]
    matches = matches or [n for n in known if n.rpartition(".")[0] == name]
    if len(matches) != 1:
        raise LaunchError(f"there is no template {name!r}. Use one of {', '.join(known)}.")
    return (_folder() / matches[0]).read_text(encoding="utf-8")


def template_purpose(name: str) -> str:
    """Its first comment. JSON has none."""
    comments = (line[2:] for line in read_template(name).splitlines() if line.startswith("# "))
    return next(comments, "DeepSpeed's own config, for a script's --deepspeed argument.")
