"""Reads the templates, and makes the batch script of `launch-safe sbatch` from the DDP one."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from launch_safe.cluster.slurm.requeue import resubmission_line
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import Resubmission
from launch_safe.submit import limits, srun
from launch_safe.submit.args import WrapperArgs

_PACKAGE = Path(__file__).resolve().parent.parent
# It is inside the package in a wheel, and beside it in a clone.
_FOLDER = (_PACKAGE if (_PACKAGE / "templates").is_dir() else _PACKAGE.parent) / "templates"
_SETUP = "# Load your modules and activate your Python environment here.\n"
_LAUNCH = 'launch-safe srun -- "$@"'
_REQUEUE = "${LAUNCH_SAFE_REQUEUE:-true}"
# These say how to submit, and not what the job is. --export may also hold a token.
_SUBMISSION = "begin dependency export export-file hold parsable quiet test-only wait".split()


def _directive(flag: srun.SlurmFlag) -> list[str]:
    """Return the flag's line, if one can hold its value. It is on sbatch's command line too."""
    if flag.value is None:
        return [flag.spelling]
    if not flag.value or not flag.value.isprintable() or re.search(r"""["'\\]""", flag.value):
        return []
    value = f'"{flag.value}"' if re.search(r"[\s#]", flag.value) else flag.value
    return flag._replace(value=value).words


def _directives(args: WrapperArgs, components: srun.Components, switches: list[str]) -> list[str]:
    """Return the #SBATCH lines. sbatch's flags and its SBATCH_* variables both win over them."""
    lines = []
    for index, flags in enumerate(components):
        values = srun.values_of(flags)
        lines += ["hetjob"] if index else []
        lines += [line for flag in flags for line in _directive(flag)]
        if not values.keys() & srun.TASK_COUNTS:
            lines.append("--ntasks-per-node=1")
        if index == 0:
            stem = os.path.splitext(os.path.basename(args.script() or ""))[0]
            name = re.sub(r"[^\w.-]", "_", stem, flags=re.ASCII) or "launch-safe"
            defaults = {"job-name": f"={name}", "open-mode": "=append"}
            defaults |= dict.fromkeys(switches, "")
            lines += [f"--{key}{value}" for key, value in defaults.items() if key not in values]
    return [f"#SBATCH {line}\n" for line in lines]


def render(args: WrapperArgs, env: Mapping[str, str]) -> str:
    given = srun.parse_flags("sbatch", args.flags)
    names = [flag.name for flags in given for flag in flags]
    if "wrap" in names:
        raise LaunchError("--wrap would replace the batch script. Name your script after `--`.")
    choices = ["no-requeue" if "SBATCH_NO_REQUEUE" in env else "requeue", *names]
    requeue = [name for name in choices if name.endswith("requeue")][-1] == "requeue"
    lasting = [[flag for flag in flags if flag.name not in _SUBMISSION] for flags in given]

    asked = limits.read(args.words, env)
    if asked.chooses_nodes:
        values = srun.values_of(given[0])
        is_implied = values.keys() & {"ntasks", "nodelist", "nodefile"}
        size = values.get("nodes", "" if is_implied else "1")
        asked.check(int(size) if size.isdecimal() else None, len(given), "gpus" in names)
        if size.isdecimal() and values.get("ntasks", "").isdecimal():
            limits.tasks_per_node(int(values["ntasks"]), int(size))
    # Without --no-kill, Slurm itself requeues a job that loses a node, the batch host included.
    switches = ["requeue"] * requeue + ["no-kill"] * asked.chooses_nodes

    shebang, *lines = read_template("ddp.sbatch").splitlines(keepends=True)
    body = "".join(lines[lines.index("\n") :])
    if not requeue:
        body = body.replace(_REQUEUE, _REQUEUE.replace("true", "false"))
    own = [resubmission_line(Resubmission(srun.words_of(lasting))) + "\n"]
    if {"export", "export-file"} & set(names) or "SBATCH_EXPORT" in env:
        own.append("export SLURM_EXPORT_ENV=ALL  # What the job has, its launchers get.\n")
    if args.setup is not None:
        own.append("set -m  # Keeps the commands below from `scancel --full --signal`.\n")
    # The user's text goes in last, and is never searched.
    before, _, rest = body.partition(_SETUP)
    between, _, after = rest.partition(_LAUNCH)
    launch = args.again("srun", [])
    head = [shebang, *_directives(args, lasting, switches)]
    return "".join([*head, before, *own, args.setup_lines(), between, launch, after])


def template_names() -> list[str]:
    return sorted(path.name for path in _FOLDER.iterdir() if path.name[0].isalpha())


def read_template(name: str) -> str:
    """Read a template. `name` may lack its ending, if that is `.sbatch` or the only one."""
    known = template_names()
    matches = [n for n in known if n in (name, f"{name}.sbatch")]
    matches = matches or [n for n in known if n.rpartition(".")[0] == name]
    if len(matches) != 1:
        raise LaunchError(f"there is no template {name!r}. Use one of {', '.join(known)}.")
    return (_FOLDER / matches[0]).read_text(encoding="utf-8")


def template_purpose(name: str) -> str:
    """Return a template's first comment. JSON has none."""
    comments = (line[2:] for line in read_template(name).splitlines() if line.startswith("# "))
    return next(comments, "DeepSpeed's own config, for a script's --deepspeed argument.")
