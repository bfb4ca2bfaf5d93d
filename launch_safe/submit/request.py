"""A wrapper's command line: `[its own and the program's flags] -- [the launcher's words]`."""

from __future__ import annotations

import os
import shlex
import shutil
import sys
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple

from launch_safe.messages import LaunchError, warn
from launch_safe.paths import absolute
from launch_safe.submit import shell

_NOT_FILES = ("-m", "--module", "--no_python", "--no-python")
_HELP = """\
usage: launch-safe {0} [{0}'s flags] [flags below] -- [launch-safe's flags] script [arguments]

Runs launch-safe under {0}, and adds the flags that a correct job needs and you did not give.

  --dry-run         print the {1} and start nothing
  --setup FILE      shell lines to run first, such as `module load` and `conda activate`
  --prefix COMMAND  run each launcher behind this, as in 'apptainer exec --nv image.sif'
"""


class Request(NamedTuple):
    program: str
    flags: list[str]  # the program's
    words: list[str]  # the launcher's
    dry_run: bool = False
    setup: str | None = None  # the file's text
    prefix: str = ""

    def launcher(self, in_container: bool = False) -> list[str]:
        """A container has its own launch-safe, on its own PATH."""
        own = ["launch-safe"] if self.prefix or in_container else this_command()
        return [*shlex.split(self.prefix), *own, *self.words]

    def again(self, program: str, flags: Sequence[str]) -> str:
        """The shell line that runs a wrapper, once the setup lines have run."""
        own = this_command() if self.setup is None else ["launch-safe"]
        prefix = [f"--prefix={self.prefix}"] if self.prefix else []
        return shell.join([*own, program, *flags, *prefix, "--", *self.words])

    def setup_lines(self) -> str:
        """If they lead to no other launch-safe, this one serves."""
        if self.setup is None:
            return ""
        folder = _commands_folder()
        return f"{self.setup}\ntype launch-safe &>/dev/null || PATH=$PATH:{shell.quote(folder)}\n"

    def script(self) -> str | None:
        """As far as that can be told without Accelerate's parser, which imports torch."""
        if not self.words[0].startswith("-"):
            return self.words[0]
        for word in self.words:
            if word in _NOT_FILES:
                break
            if word.endswith(".py") and not word.startswith("-"):
                return word
        return None

    def check_script(self, folder: str = "") -> None:
        """Now, and not after hours in the queue."""
        script = self.script()
        if not script or script == "doctor" or self.prefix or self.setup is not None:
            return
        if os.path.exists(path := os.path.join(folder, script)):
            return
        if script.startswith("python") or script in ("accelerate", "torchrun", "launch-safe"):
            raise LaunchError(
                f"leave {script} out: after `--` come launch-safe's flags and a script."
            )
        if not os.path.isabs(path):
            raise LaunchError(
                f"there is no script {path} in {os.getcwd()}. Check its path, or make it absolute "
                "if only the nodes have it."
            )
        warn(f"this host has no {path}. The job will fail unless the nodes have it.")


def this_command() -> list[str]:
    return [sys.executable, "-m", "launch_safe"]


def _commands_folder() -> str:
    """Where this copy's `launch-safe` is. `pip install --target` puts it beside the package."""
    found = absolute(sys.argv[0])
    if not found.endswith(".py"):
        return os.path.dirname(found)
    beside = os.path.join(os.path.dirname(os.path.dirname(found)), "bin")
    return beside if shutil.which("launch-safe", path=beside) else sysconfig.get_path("scripts")


def _is_open_mpi_prefix(value: str) -> bool:
    """Open MPI's --prefix is the folder that it is installed in. Ours is a command."""
    return os.path.isdir(value) or (value.startswith("/") and not shutil.which(value.split()[0]))


def parse(program: str, argv: Sequence[str]) -> Request | None:
    """None if help was asked for, and printed."""
    split = argv.index("--") if "--" in argv else len(argv)
    rest, request = list(argv[:split]), Request(program, [], list(argv[split + 1 :]))
    if {"-h", "--help"} & set(rest if split < len(argv) else rest[:1]):
        print(_HELP.format(program, "batch script" if program == "sbatch" else "command"), end="")
        return None
    example = f"launch-safe {program} {'-n 2' if program == 'mpirun' else '-N2'} -- train.py"
    if split == len(argv):
        raise LaunchError(f"put `--` between {program}'s flags and the script, as in `{example}`.")
    if all(word.startswith("-") for word in request.words):
        raise LaunchError(f"no script follows the `--`. Name one, as in `{example}`.")
    while rest:
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        if word in ("--dry-run", "--dry_run"):
            request = request._replace(dry_run=True)
        elif name not in ("--setup", "--prefix"):
            request.flags.append(word)
        elif not (value := value if equals or not rest else rest.pop(0)).strip():
            raise LaunchError(f"{name} needs a value before the `--`.")
        elif name == "--setup":
            request = request._replace(setup=(request.setup or "") + shell.read_setup(value))
        elif program == "mpirun" and _is_open_mpi_prefix(value):
            request.flags.extend((name, value))
        else:
            request = request._replace(prefix=value)
    try:
        shlex.split(request.prefix)
    except ValueError as error:
        raise LaunchError(f"--prefix {request.prefix!r} is no command: {error}.") from None
    return request
