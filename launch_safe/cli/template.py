"""`launch-safe template [NAME]`."""

from __future__ import annotations

import argparse

from launch_safe.submit import templates


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "launch-safe template", description="List the job scripts and configs, or print one."
    )
    parser.add_argument("name", nargs="?", help="the one to print, such as ddp")
    return parser


def run(argv: list[str]) -> int:
    if name := make_parser().parse_args(argv).name:
        print(templates.read(name), end="")
        return 0
    names = templates.names()
    for name in names:
        print(name.ljust(max(map(len, names)) + 1), templates.purpose(name))
    return 0
