"""`launch-safe checkpoints DIR`. It imports no torch, and changes nothing."""

from __future__ import annotations

import argparse
import json
import os
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from launch_safe.checkpoint import files, layouts, validate
from launch_safe.checkpoint.layouts.accelerate import STATE_FILE
from launch_safe.checkpoint.layouts.base import Layout, Role
from launch_safe.protocol.checkpoint import State
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.util import fs
from launch_safe.util.messages import byte_size, say, table
from launch_safe.util.paths import absolute

JSON_VERSION = 1
EXIT_NONE = 1
_AGES = ((86400, "d"), (3600, "h"), (60, "min"), (1, "s"))


@dataclass(frozen=True)
class Row:
    name: str
    path: str
    step: int | None
    size: int
    time: float
    ranks: int | None
    state: State
    reason: str | None
    checksums: bool
    shards_elsewhere: int


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "launch-safe checkpoints",
        description="List the checkpoints in a folder, and mark the one that a resume would take.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "dir", help="Trainer's output_dir, Accelerate's project_dir, or one checkpoint"
    )
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--json", action="store_true", help="print the list as JSON")
    form.add_argument("--latest", action="store_true", help="print only the path to resume from")
    parser.add_argument(
        "--verify", action="store_true", help="read the files and check their checksums"
    )
    return parser


def _looks_like_one(folder: Path) -> bool:
    try:
        return bool({files.MANIFEST, files.INCOMPLETE, STATE_FILE} & set(fs.listing(folder)))
    except OSError:
        return False


def _find(folder: Path) -> list[tuple[Path, Layout]]:
    """List the checkpoints that a resume chooses among, in its order, then any other states."""
    numbered = [
        (home / name, layout)
        for home, layout in (
            (folder, layouts.TRAINER),
            (folder, layouts.STATE),
            (folder / "checkpoints", layouts.STATE),
        )
        for name in validate.candidates(home, layout)
    ]
    others = [folder / name for name in fs.listing(folder) if not name.startswith("_")]
    named = [path for path in others if path not in dict(numbered) and _looks_like_one(path)]
    is_trainers = layouts.TRAINER.step_of(os.path.basename(absolute(folder))) is not None
    if not numbered and not named and (is_trainers or _looks_like_one(folder)):
        return [(folder, layouts.TRAINER if is_trainers else layouts.STATE)]
    named.sort(key=lambda path: -_describe(path, layouts.STATE, False).time)
    return numbered + [(path, layouts.STATE) for path in named]


def _describe(path: Path, layout: Layout, verify: bool) -> Row:
    copy = validate.scan(path, verify)
    found, record = validate.validate_copies([copy], layout), copy.manifest
    name = os.path.basename(absolute(path))
    step = layout.step_of(name)
    seeded = len(layouts.with_role(copy.good, Role.RNG))
    return Row(
        name=name,
        path=str(path),
        step=record.step if step is None and record else step,
        size=_size(path),
        time=record.time if record else os.lstat(path).st_mtime,
        ranks=record.ranks if record else seeded or None,
        state=found.state,
        reason=found.reason or (None if record else "it has no manifest; its structure is sound"),
        checksums=any(entry.sha256 for entry in record.files.values()) if record else False,
        shards_elsewhere=record.shards_elsewhere if record else 0,
    )


def _size(path: Path) -> int:
    try:
        return sum(fs.size(path / name) or 0 for name in files.walk(path))
    except OSError:
        return 0


def _age(then: float) -> str:
    seconds = max(time.time() - then, 0)
    return next((f"{seconds // span:.0f} {unit}" for span, unit in _AGES if seconds >= span), "0 s")


def _table(rows: list[Row], chosen: Row | None, verify: bool) -> str:
    cells = [["", "NAME", "STEP", "SIZE", "AGE", "RANKS", "STATE"]]
    for row in reversed(rows):
        state = f"{row.state}: {row.reason}" if row.reason else row.state
        if verify and row.state == State.WHOLE:
            state += ", checksums match" if row.checksums else ", saved without --checksums"
        if row.shards_elsewhere:
            state += f" ({row.shards_elsewhere} of its shards are on other nodes)"
        step, ranks = ("-" if number is None else str(number) for number in (row.step, row.ranks))
        mark = "*" if row is chosen else ""
        cells.append([mark, row.name, step, byte_size(row.size), _age(row.time), ranks, state])
    # Names come from the disk and from manifests: keep their control characters off the terminal.
    cells = [[cell if cell.isprintable() else ascii(cell) for cell in line] for line in cells]
    footer = "* a resume takes this one" if chosen else "none is usable"
    if chosen and chosen.step is None:
        footer = "* the newest usable one; the script decides which it loads"
    return "\n".join([*table(cells), footer])


def run(argv: list[str]) -> int:
    args = make_parser().parse_args(argv)
    folder = Path(args.dir)
    try:
        os.listdir(folder)
        rows = [_describe(path, layout, args.verify) for path, layout in _find(folder)]
    except OSError as error:
        raise LaunchError(f"cannot read {error.filename or folder}: {error.strerror}.") from error
    chosen = next((row for row in rows if row.state != State.TORN), None)
    torn = any(r.state == State.TORN or (r.checksums and r.state != State.WHOLE) for r in rows)
    if args.json:
        latest, listing = chosen and chosen.path, [asdict(row) for row in reversed(rows)]
        print(json.dumps({"version": JSON_VERSION, "latest": latest, "checkpoints": listing}))
    elif args.latest and chosen:
        os.write(1, os.fsencode(chosen.path) + b"\n")
    elif args.latest or not rows:
        say(f"{folder} holds no {'usable ' if rows else ''}checkpoint")
    else:
        print(_table(rows, chosen, args.verify))
    if args.latest:
        return 0 if chosen else EXIT_NONE
    return EXIT_NONE if args.verify and torn else 0
