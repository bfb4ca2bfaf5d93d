"""`--tee` and `--log_dir`, through torchrun's own code, so the files and prefixes are the same."""

from __future__ import annotations

import argparse
import contextlib
import os
import string
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from launch_safe.launcher.output.pump import TAIL_BYTES
from launch_safe.launcher.processes import Spec
from launch_safe.messages import LaunchError


def _wanted(args: argparse.Namespace) -> bool:
    return bool(args.log_dir or args.tee != "0" or getattr(args, "redirects", "0") != "0")


def needs_stock(args: argparse.Namespace) -> bool:
    if not _wanted(args):
        return False
    from torch.distributed.elastic import multiprocessing

    return not hasattr(multiprocessing, "DefaultLogsSpecs")


def tail(path: str) -> str:
    with contextlib.suppress(OSError), open(path, "rb") as file:
        file.seek(max(os.path.getsize(path) - TAIL_BYTES, 0))
        return file.read().decode(errors="replace")
    return ""


class Logs:
    def __init__(self, args: argparse.Namespace, scratch: str) -> None:
        self._role, self._scratch = args.role, scratch
        self._tails: list[Any] = []
        self._specs = None
        tee, redirects = args.tee, getattr(args, "redirects", "0")
        if _wanted(args):
            from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std

            try:
                self._specs = DefaultLogsSpecs(
                    args.log_dir, Std.from_str(redirects), Std.from_str(tee)
                )
            except (ValueError, OSError) as error:
                raise LaunchError(f"cannot use --tee {tee} or --log_dir: {error}") from error

    def open(self, specs: Sequence[Spec]) -> None:
        """Give each rank of one attempt its files."""
        if self._specs is None:
            for spec in specs:
                spec.env["TORCHELASTIC_ERROR_FILE"] = os.path.join(
                    self._scratch, f"error-{spec.rank}.json"
                )
            return
        from torch.distributed.elastic.multiprocessing.tail_log import TailLog

        try:
            files = self._specs.reify({index: spec.env for index, spec in enumerate(specs)})
        except OSError as error:
            raise LaunchError(f"cannot write the ranks' logs: {error}") from error
        template = string.Template(
            os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "[$role_name$local_rank]:")
        )
        prefixes = {}
        for index, spec in enumerate(specs):
            spec.stdout, spec.stderr = files.stdouts[index], files.stderrs[index]
            prefixes[index] = template.safe_substitute(
                role_name=self._role, rank=spec.rank, local_rank=spec.env["LOCAL_RANK"]
            )
        self._tails = [
            TailLog(self._role, paths, stream, prefixes).start()
            for paths, stream in ((files.tee_stdouts, sys.stdout), (files.tee_stderrs, sys.stderr))
        ]

    def close(self, specs: Sequence[Spec], exceptions: Mapping[int, dict[str, Any]]) -> None:
        """A rank's own file gets the traceback that it left to the job's report."""
        while self._tails:
            self._tails.pop().stop()
        for spec in specs:
            if spec.stderr and spec.rank in exceptions:
                with contextlib.suppress(OSError), open(spec.stderr, "a", errors="replace") as file:
                    file.write(exceptions[spec.rank]["traceback"])
