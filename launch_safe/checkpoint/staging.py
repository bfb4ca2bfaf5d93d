"""A staging folder, and how what it holds gets its real name. This is one disk's side of a save.

    _launch-safe-staging-<token>/
        checkpoint-8/   what upstream writes, and then the manifest
        …-intent        where that goes and how; written once it is whole on this disk
        …-go            written once it is whole on every disk
        …-old/          the checkpoint that had the name before

From `go` on, every step can be repeated. So whoever finds a dead job's staging finishes the
commit if `go` is there, or if that can do no harm, and else deletes it.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import secrets
import shutil
from collections.abc import Collection
from dataclasses import asdict, dataclass
from pathlib import Path

from launch_safe import textfile
from launch_safe.checkpoint import claim, disk, manifest, names
from launch_safe.messages import say, warn
from launch_safe.paths import absolute

PURPOSE = "staging"
_INTENT, _GO, _OLD = (names.OURS + name for name in ("intent", "go", "old"))

# What to do when the name is taken.
MERGE = "merge"  # replace files one by one: the folder may hold other things, and stays put
SWAP = "swap"  # replace the folder, and keep what only the old one had
ASIDE = "aside"  # the old one is broken: keep it under another name


@dataclass(frozen=True)
class Intent:
    id: str
    name: str  # of the staged folder
    target: str  # relative to the folder that holds the staging
    mode: str


class Staging:
    def __init__(self, root: Path) -> None:
        self.root = root

    def create(self, name: str, run: str) -> None:
        (self.root / name).mkdir(parents=True, exist_ok=True)
        claim.take(self.root, run)

    def prepare(self, intent: Intent) -> None:
        disk.write(self.root / _INTENT, json.dumps(asdict(intent)))
        disk.flush(self.root)
        disk.flush(self.root.parent)
        # A job that took this one for dead has deleted files, and upstream may have made the
        # folder again. Its claim is the first thing to go.
        if not (self.root / claim.FILE).exists():
            (self.root / _INTENT).unlink()
            raise OSError(f"another process removed {self.root} while it was being written")

    def intent(self) -> Intent | None:
        try:
            intent = Intent(**json.loads(textfile.head(self.root / _INTENT)))
            manifest.checked_name(intent.name)
            if intent.target != ".":
                manifest.checked_name(intent.target)
        except (OSError, ValueError, TypeError, AttributeError, RecursionError):
            return None
        return intent

    @property
    def decided(self) -> bool:
        return (self.root / _GO).exists()

    def commit(self, intent: Intent) -> None:
        begun = self.decided
        disk.write(self.root / _GO, "")
        disk.flush(self.root)
        staged, old = self.root / intent.name, self.root / _OLD
        target = self.root.parent / intent.target
        if not begun or _still_staged(staged, intent):
            self._put_in_place(staged, target, intent.mode)
        (target / names.INCOMPLETE).unlink(missing_ok=True)
        # After an exchange, the folder that had the name is where the staged one was.
        for replaced in (old, staged) if intent.mode == SWAP else ():
            for name in disk.listing(replaced):
                if names.WEIGHT_SHARD.fullmatch(name) or name == names.JIT_SENTINEL:
                    (replaced / name).unlink()
            disk.move_contents(replaced, target, overwrite=False)
        _drop_outdated(target, intent)
        # What the script wrote beside its checkpoint belongs beside the real one.
        shutil.rmtree(staged, ignore_errors=True)
        parent = Path(absolute(target)).parent
        if not all(map(names.is_ours, disk.listing(self.root))):
            disk.move_contents(self.root, parent, overwrite=True)
        disk.flush(target if intent.target == "." else parent)
        self.discard()

    def can_commit_alone(self, intent: Intent) -> bool:
        """It is whole without the other disks, and would replace nothing."""
        record = manifest.peek(self.root / intent.name)
        if not record or os.path.lexists(self.root.parent / intent.target):
            return False
        return not record.is_partial

    def _put_in_place(self, staged: Path, target: Path, mode: str) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        if not os.path.lexists(target):
            free = True
        elif mode == MERGE or target.is_symlink() or os.path.ismount(target):
            free = False
        elif mode == SWAP and disk.try_exchange(staged, target):
            return
        else:
            free = self._vacate(target, mode)
        if not (free and _rename_folder(staged, target)):
            _merge(staged, target)

    def _vacate(self, target: Path, mode: str) -> bool:
        if mode == SWAP:
            return disk.try_rename(target, self.root / _OLD)
        aside = self.root.parent / f"_broken-{target.name}-{secrets.token_hex(3)}"
        moved = disk.try_rename(target, aside)
        if moved:
            say(f"the old {target} was not usable, and is kept as {aside.name}")
        return moved

    def discard(self) -> None:
        with contextlib.suppress(OSError):
            (self.root / _INTENT).unlink()
        claim.release(self.root)
        with contextlib.suppress(OSError):
            (self.root / claim.FILE).unlink()
        shutil.rmtree(self.root, ignore_errors=True)

    def abandon(self) -> None:
        """After an error. One that is prepared may be committed elsewhere, so `recover` decides."""
        if self.intent():
            claim.release(self.root)
        else:
            self.discard()


def _still_staged(staged: Path, intent: Intent) -> bool:
    """Whether an interrupted commit has yet to put this folder in place."""
    if not intent.id:
        return staged.exists()
    record = manifest.peek(staged)
    return record is not None and record.id == intent.id


def _drop_outdated(target: Path, intent: Intent) -> None:
    """An earlier save of this name had other ranks on this disk. Their files would pass for new."""
    record = manifest.peek(target) if intent.id else None
    if record and record.id == intent.id and record.is_partial:
        for name in record.among_elsewhere(disk.walk(target)):
            (target / name).unlink()
            disk.flush((target / name).parent)


def _rename_folder(staged: Path, target: Path) -> bool:
    try:
        return disk.try_rename(staged, target)
    except OSError as error:
        if error.errno in (errno.ENOTEMPTY, errno.EEXIST):  # Another rank has just made it.
            return False
        raise


def _merge(staged: Path, target: Path) -> None:
    """File by file. The manifest, moved last, marks the commit."""
    target.mkdir(exist_ok=True)
    has_manifest = (staged / names.MANIFEST).exists()
    if has_manifest:
        disk.write(target / names.INCOMPLETE, "")
        disk.flush(target)
    disk.move_contents(staged, target, overwrite=True)
    if has_manifest:
        disk.move_file(staged / names.MANIFEST, target / names.MANIFEST)
        disk.flush(target)


def _leftovers(folder: Path, purpose: str) -> list[Path]:
    prefix = f"{names.OURS}{purpose}-"
    found = [folder / name for name in disk.listing(folder) if name.startswith(prefix)]
    return [path for path in found if not path.is_symlink()]


def recover(folder: Path, committed: Collection[str] | None = None) -> None:
    """Finish or clear what dead jobs left in `folder`.

    `committed`: the ids of the saves that some disk has committed. Without it, a staging that is
    whole here but undecided is left for a caller that has asked the other disks.
    """
    stagings = _leftovers(folder, PURPOSE)
    living = claim.alive([folder, *stagings])
    try:
        for root in stagings:
            staging = Staging(root)
            intent = staging.intent()
            if root in living or (folder in living and committed is None):
                continue
            if intent and (
                staging.decided
                or intent.id in (committed or ())
                or staging.can_commit_alone(intent)
            ):
                staging.commit(intent)
                say(f"finished the interrupted commit of {absolute(folder / intent.target)}")
            elif not intent or not intent.id or committed is not None:
                staging.discard()
        if folder not in living:
            (folder / claim.FILE).unlink(missing_ok=True)
        if folder not in living or committed is not None:
            for path in _leftovers(folder, disk.TRASH):
                shutil.rmtree(path, ignore_errors=True) if path.is_dir() else path.unlink()
    except OSError as error:
        # A folder that is only read from may be somebody else's, or on a read-only mount.
        if stagings:
            warn(f"cannot clear what an earlier job left in {folder}: {error}")
