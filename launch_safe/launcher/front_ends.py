"""Asks `trl`, axolotl or LLaMA-Factory which launcher it would start, and with which variables.

The front end's own command runs in a child, `front_end_probe.py`, up to that point. So its flags,
its config files and its `.env` keep their meaning, and the launcher stays free of its imports.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

import launch_safe
from launch_safe import cluster
from launch_safe.launcher import worker_spec
from launch_safe.launcher.reaper import ignore_requests
from launch_safe.protocol import codec
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.other_commands import FRONT_ENDS, FrontEndLaunch
from launch_safe.util.messages import say
from launch_safe.util.polling import poll

# As for an installed command, the working folder is not on the path.
_START = (
    "import sys; sys.path[:] = [*filter(None, sys.path), sys.argv.pop(1)]; "
    "from launch_safe.launcher.front_end_probe import main; main()"
)
_TRL_OTHERS = ("env", "chat", "skills", "vllm-serve")
_AXOLOTL_REFUSED = {
    "--sweep": "it starts several jobs. Run one command for each config",
    "--cloud": "the job would run elsewhere. Run it without launch-safe",
    "--use-ray": "Ray would start the ranks. Leave it out",
}
_LLAMAFACTORY_REFUSED = {
    "USE_RAY": "Ray would start the ranks",
    "USE_V1": "that trainer is not transformers'",
}


def ask(name: str, words: list[str], keep_stdout: bool) -> FrontEndLaunch:
    """Return what the command would start. `keep_stdout`: its own output goes to stderr."""
    _check(name, words)
    # A front end that takes itself for a rank would join the others as it reads its arguments.
    env = worker_spec.inherited(os.environ, one_rank_per_task=False)
    env = {key: value for key, value in env.items() if key not in worker_spec.RANK_VARIABLES}
    if FRONT_ENDS[name] == "llamafactory" and (task := cluster.detect(os.environ)):
        env.update({"FORCE_TORCHRUN": "1"} if task.tasks > 1 else {})
    root = os.path.dirname(os.path.dirname(os.path.abspath(launch_safe.__file__)))
    with tempfile.TemporaryFile() as answer:
        child = subprocess.Popen(
            [sys.executable, "-c", _START, root, str(answer.fileno()), name, *words],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=2 if keep_stdout else None,
            pass_fds=[answer.fileno()],
            preexec_fn=ignore_requests,
        )
        try:
            poll(
                lambda: child.poll() is not None,
                lambda waited: say(f"{name} is still reading its arguments after {waited:.0f} s"),
            )
        finally:
            child.kill()
        answer.seek(0)
        if text := answer.read():
            return codec.loads(FrontEndLaunch, text)
    if not child.returncode and {"-h", "--help", "--version"} & set(words):
        raise LaunchError("", 0)
    raise LaunchError(
        f"{name} ended with code {child.returncode} on {os.uname().nodename} before it started a "
        "training. Its own message is above."
    )


def _check(name: str, words: list[str]) -> None:
    package, action = FRONT_ENDS[name], words[0] if words else ""
    trains = action not in ("", *_TRL_OTHERS) if package == "trl" else action == "train"
    if not trains and not action.startswith("-"):
        example = f"{name} {'sft' if package == 'trl' else 'train'}"
        raise LaunchError(
            f"`{f'{name} {action}'.strip()}` is no training, as `{example}` is. Run it without "
            "launch-safe."
        )
    for word in words if package == "axolotl" else ():
        if reason := _AXOLOTL_REFUSED.get(flag := word.partition("=")[0]):
            raise LaunchError(f"launch-safe cannot honour axolotl's {flag}: {reason}.")
    for variable, reason in _LLAMAFACTORY_REFUSED.items() if package == "llamafactory" else ():
        if os.environ.get(variable, "").lower() in ("1", "y", "true"):
            raise LaunchError(f"launch-safe cannot honour {variable}: {reason}. Unset it.")
