"""The batch script of `launch-safe sbatch`: the DDP template, with the user's flags and words."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence

from launch_safe.messages import LaunchError
from launch_safe.submit import chain, slurm_flags, templates
from launch_safe.submit.request import Request
from launch_safe.submit.slurm_flags import TASK_COUNTS, Flag

_SETUP = "# Load your modules and activate your Python environment here.\n"
_LAUNCH = 'launch-safe srun -- "$@"'
_REQUEUE = "${LAUNCH_SAFE_REQUEUE:-true}"
# These say how to submit, and not what the job is. --export may also hold a token.
_SUBMISSION = "begin dependency export export-file hold parsable quiet test-only wait".split()


def _directive(flag: Flag) -> list[str]:
    """None for a value that such a line cannot hold. sbatch has it on its command line too."""
    if flag.value is None:
        return [flag.spelling]
    if not flag.value or not flag.value.isprintable() or re.search(r"""["'\\]""", flag.value):
        return []
    value = f'"{flag.value}"' if re.search(r"[\s#]", flag.value) else flag.value
    return flag._replace(value=value).words


def _directives(request: Request, components: Sequence[Sequence[Flag]], requeue: bool) -> list[str]:
    """sbatch's flags and its SBATCH_* variables both win over these lines."""
    lines = []
    for index, flags in enumerate(components):
        said = slurm_flags.said(flags)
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


def render(request: Request, env: Mapping[str, str]) -> str:
    given = slurm_flags.parse("sbatch", request.flags)
    names = [flag.name for flags in given for flag in flags]
    if "wrap" in names:
        raise LaunchError("--wrap would replace the batch script. Name your script after `--`.")
    choices = ["no-requeue" if "SBATCH_NO_REQUEUE" in env else "requeue", *names]
    requeue = [name for name in choices if name.endswith("requeue")][-1] == "requeue"
    lasting = [[flag for flag in flags if flag.name not in _SUBMISSION] for flags in given]

    shebang, *lines = templates.read("ddp.sbatch").splitlines(keepends=True)
    body = "".join(lines[lines.index("\n") :])
    if not requeue:
        body = body.replace(_REQUEUE, _REQUEUE.replace("true", "false"))
    own = [chain.Link(slurm_flags.words_of(lasting)).line() + "\n"]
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
