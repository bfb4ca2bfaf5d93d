"""Runs a front end's own command until it starts a launcher, and reports that in its place.

It is a child of the launcher: see `front_ends.py`.
"""

from __future__ import annotations

import argparse
import os
import sys
import types
from collections.abc import Mapping, Sequence
from importlib import import_module, metadata
from typing import Any, NoReturn

from launch_safe.distributed.nested_launch import FRONT_END_FILE
from launch_safe.protocol import codec
from launch_safe.protocol.other_commands import FRONT_ENDS, FrontEndLaunch
from launch_safe.util.messages import say

# LLaMA-Factory passes each of these flags, with a value for one node unless its variable is set.
_LLAMAFACTORY_FLAGS = "nnodes node_rank nproc_per_node master_addr master_port".split()


class Probe:
    def __init__(self, answer: int, package: str) -> None:
        self._answer, self._package = answer, package
        self._typed, self._env = list(sys.argv), dict(os.environ)

    def report(
        self, launcher: str, given: Sequence[object], env: Mapping[str, str] | None = None
    ) -> NoReturn:
        words, one_per_gpu = [str(word) for word in given], False
        if launcher == "torchrun":
            words, one_per_gpu = self._without_defaults(words)
        changed = dict((env or os.environ).items() - self._env.items())
        with open(self._answer, "w") as answer:
            answer.write(codec.dumps(FrontEndLaunch(launcher, words, changed, one_per_gpu)))
        _end(0)

    def _without_defaults(self, words: list[str]) -> tuple[list[str], bool]:
        """Leave out what the front end has assumed of the job's shape, knowing only this task."""
        if self._package == "llamafactory":
            script = next(n for n, word in enumerate(words) if word.endswith(".py"))
            unset = [name for name in _LLAMAFACTORY_FLAGS if name.upper() not in self._env]
            pairs = zip(words[:script:2], words[1:script:2])
            kept = [pair for pair in pairs if pair[0][2:].replace("-", "_") not in unset]
            return [*sum(kept, ()), *words[script:]], "nproc_per_node" in unset
        if self._package == "trl" and words[0] == "--nproc_per_node":
            import torch

            is_typed = any(word.replace("-", "_").startswith("__nproc") for word in self._typed)
            if not is_typed and words[1] == str(max(torch.accelerator.device_count(), 1)):
                return words[2:], not any(word.startswith("--nproc") for word in words[2:])
        return words, False

    def watch_processes(self, event: str, details: tuple[Any, ...]) -> None:
        """Catch a launcher that is started as a process. This is an audit hook."""
        if event in ("subprocess.Popen", "os.exec") and isinstance(details[1], (list, tuple)):
            (program, *words), env = map(str, details[1]), details[-1]
            if os.path.basename(program) == "torchrun":
                self.report("torchrun", words, env)
            if os.path.basename(program) == "accelerate" and words[:1] == ["launch"]:
                self.report("accelerate", words[1:], env)
            if program == sys.executable and words and FRONT_END_FILE.fullmatch(words[0]):
                self.report("python", words, env)

    def watch_trl(self) -> None:
        """It calls the launchers in its own process."""
        torchrun = import_module("torch.distributed.run")
        accelerate = import_module("accelerate.commands.launch")
        make_parser = accelerate.launch_command_parser

        def parser(*args: Any, **kwargs: Any) -> argparse.ArgumentParser:
            made = make_parser(*args, **kwargs)
            made.parse_args = lambda words=None: self.report("accelerate", words or sys.argv[1:])
            return made

        vars(torchrun)["main"] = lambda words: self.report("torchrun", words)
        vars(accelerate)["launch_command_parser"] = parser

    def watch_axolotl(self) -> None:
        """With `--launcher python`, it trains in its own process."""
        module = import_module("axolotl.cli.utils.train")
        vars(module)["_launch_python_training"] = lambda config, options: self.report(
            "python", module.build_command(["-m", "axolotl.cli.train", config], options)
        )

    def watch_llamafactory(self) -> None:
        """With one device, it trains in its own process, as its launcher's file would."""
        tuner = types.ModuleType("llamafactory.train.tuner")
        vars(tuner)["run_exp"] = lambda: self.report(
            "python", [sys.modules["llamafactory.launcher"].__file__, *sys.argv[1:]]
        )
        sys.modules[tuner.__name__] = tuner


def _end(code: int) -> NoReturn:
    """Exit past the front end's own handlers."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


def _refuse(message: str) -> NoReturn:
    say(f"error: {message}")
    _end(2)


def main() -> None:
    _, answer, name, *words = sys.argv
    sys.argv, package = [name, *words], FRONT_ENDS[name]
    # Without one, python-dotenv takes this for a prompt, and reads another `.env`.
    sys.modules["__main__"].__file__ = __file__
    probe = Probe(int(answer), package)
    try:
        entries = metadata.distribution(package).entry_points
    except metadata.PackageNotFoundError:
        _refuse(f"{sys.executable} has no {package}. Install launch-safe and it side by side.")
    sys.addaudithook(probe.watch_processes)
    getattr(probe, f"watch_{package}")()
    # A release that starts its training in an unknown way must not run it here, without guards.
    import_module("torch").optim.Optimizer.__init__ = lambda *_, **__: _refuse(
        f"this {name} trains in its own process. Give launch-safe its training module, with -m."
    )
    sys.exit(next(entry for entry in entries if entry.name == name).load()())
