"""Reads a wrapper's command line: `[its own and the program's flags] -- [the launcher's]`."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Sequence
from typing import NamedTuple

from launch_safe.protocol import other_commands
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.submit.limits import NODE_FLAGS
from launch_safe.util import textfile
from launch_safe.util.messages import warn
from launch_safe.util.paths import absolute

_MAX_SETUP = 100_000
_THIS_COMMAND = (sys.executable, "-m", "launch_safe")
_NOT_FILES = ("-m", "--module", "--no_python", "--no-python")
_HELP = """\
usage: launch-safe {0} [{0}'s flags] [flags below] -- [launch-safe's flags] script [arguments]
       launch-safe {0} ... -- [launch-safe's flags] torchrun|deepspeed|trl|axolotl|... [its words]

Runs launch-safe under {0}, and adds the flags that a correct job needs and you did not give.

  --dry-run         print the {1} and start nothing
  --setup FILE      shell lines to run first, such as `module load` and `conda activate`
  --prefix COMMAND  run each launcher behind this, as in 'apptainer exec --nv image.sif'
"""


class WrapperArgs(NamedTuple):
    program: str
    flags: list[str]  # the program's
    words: list[str]  # the launcher's
    dry_run: bool = False
    setup: str | None = None  # the file's text
    prefix: str = ""

    def launcher(self, in_container: bool = False) -> list[str]:
        """Return the launcher's command. A container has its own launch-safe, on its own PATH."""
        own = ["launch-safe"] if self.prefix or in_container else _THIS_COMMAND
        return [*shlex.split(self.prefix), *own, *self.words]

    def again(self, program: str, flags: Sequence[str]) -> str:
        """Return the shell line that runs a wrapper, once the setup lines have run."""
        own = _THIS_COMMAND if self.setup is None else ["launch-safe"]
        prefix = [f"--prefix={self.prefix}"] if self.prefix else []
        return shell_join([*own, program, *flags, *prefix, "--", *self.words])

    def setup_lines(self) -> str:
        """Return the setup lines, and one that adds this launch-safe if they bring no other."""
        if self.setup is None:
            return ""
        folder = shell_quote(_commands_folder())
        return f"{self.setup}\ntype launch-safe &>/dev/null || PATH=$PATH:{folder}\n"

    def script(self) -> str | None:
        """Guess the script without Accelerate's parser, which imports torch."""
        first = self.words[0]
        if not (first.startswith("-") or other_commands.is_named(first)):
            return first
        for word in self.words:
            is_front_end = word in other_commands.FRONT_ENDS and other_commands.is_named(word)
            if word in _NOT_FILES or is_front_end:
                break
            if word.endswith(".py") and not word.startswith("-"):
                return word
        return None

    def check_script(self, folder: str = "") -> None:
        """Refuse a missing script now, and not after hours in the queue."""
        script = self.script()
        if not script or script == "doctor" or self.prefix or self.setup is not None:
            return
        if os.path.exists(path := os.path.join(folder, script)):
            return
        if script.startswith("python") or script in ("accelerate", "launch-safe"):
            raise LaunchError(
                f"leave {script} out: after `--` come launch-safe's flags and a script."
            )
        if not os.path.isabs(path):
            raise LaunchError(
                f"there is no script {path} in {os.getcwd()}. Check its path, or make it absolute "
                "if only the nodes have it."
            )
        warn(f"this host has no {path}. The job will fail unless the nodes have it.")


def shell_quote(word: str) -> str:
    """Quote for bash, in printable text: sbatch refuses a CRLF, and editors change hidden bytes."""
    if word.isprintable():
        return shlex.quote(word)
    plain = set(range(32, 127)) - set(b"'\\")
    return "$'" + "".join(chr(b) if b in plain else f"\\x{b:02x}" for b in os.fsencode(word)) + "'"


def shell_join(words: Sequence[str]) -> str:
    return " ".join(map(shell_quote, words))


def _commands_folder() -> str:
    """Find this copy's `launch-safe`. `pip install --target` puts it beside the package."""
    found = absolute(sys.argv[0])
    if not found.endswith(".py"):
        return os.path.dirname(found)
    beside = os.path.join(os.path.dirname(os.path.dirname(found)), "bin")
    return beside if shutil.which("launch-safe", path=beside) else sysconfig.get_path("scripts")


def _is_open_mpi_prefix(value: str) -> bool:
    """Tell Open MPI's --prefix, the folder that it is installed in, from ours, a command."""
    return os.path.isdir(value) or (value.startswith("/") and not shutil.which(value.split()[0]))


def parse(program: str, argv: Sequence[str]) -> WrapperArgs:
    split = argv.index("--") if "--" in argv else len(argv)
    rest, args = list(argv[:split]), WrapperArgs(program, [], list(argv[split + 1 :]))
    if {"-h", "--help"} & set(rest if split < len(argv) else rest[:1]):
        print(_HELP.format(program, "batch script" if program == "sbatch" else "command"), end="")
        raise LaunchError("", 0)
    example = f"launch-safe {program} {'-n 2' if program == 'mpirun' else '-N2'} -- train.py"
    if split == len(argv):
        raise LaunchError(f"put `--` between {program}'s flags and the script, as in `{example}`.")
    if all(word.startswith("-") for word in args.words):
        raise LaunchError(f"no script follows the `--`. Name one, as in `{example}`.")
    while rest:
        word = rest.pop(0)
        name, equals, value = word.partition("=")
        if word in ("--dry-run", "--dry_run"):
            args = args._replace(dry_run=True)
        elif name not in ("--setup", "--prefix") and name.replace("_", "-") not in NODE_FLAGS:
            args.flags.append(word)
        elif not (value := value if equals or not rest else rest.pop(0)).strip():
            raise LaunchError(f"{name} needs a value before the `--`.")
        elif name == "--setup":
            args = args._replace(setup=(args.setup or "") + read_setup(value))
        elif name != "--prefix":  # They are the launcher's flags, but the wrapper acts on them.
            args.words.insert(0, f"{name}={value}")
        elif program == "mpirun" and _is_open_mpi_prefix(value):
            args.flags.extend((name, value))
        else:
            args = args._replace(prefix=value)
    try:
        shlex.split(args.prefix)
    except ValueError as error:
        raise LaunchError(f"--prefix {args.prefix!r} is no command: {error}.") from None
    return args


def read_setup(path: str) -> str:
    # bash gets the bytes of a file in another encoding as they are.
    text = textfile.read(path, "--setup", _MAX_SETUP, errors="surrogateescape")
    data = text.encode(errors="surrogateescape")
    # An open quote or here-document would swallow the line that starts the job.
    check = subprocess.run(["bash", "-nO", "extglob"], input=data, capture_output=True)
    if complaint := re.search(r"line [0-9]+: .*", check.stderr.decode(errors="replace")):
        raise LaunchError(f"bash cannot read --setup {path}: {complaint[0]}")
    if re.search(rb"(?m)^#SBATCH\b", data):
        warn(f"the #SBATCH lines of {path} have no effect. Give those flags before the `--`.")
    return os.fsdecode(data).rstrip("\n") + "\n"
