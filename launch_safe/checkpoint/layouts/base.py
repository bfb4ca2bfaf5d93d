"""The interface of a checkpoint layout. docs/how-it-works.md says how to add one."""

from __future__ import annotations

import enum
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import ClassVar


class Role(enum.Flag):
    """What a file is for. It may have several roles, from several layouts."""

    NONE = 0
    WEIGHTS = enum.auto()
    OPTIMIZER = enum.auto()
    RNG = enum.auto()  # one rank's RNG state
    SHARD = enum.auto()  # a large file that may be kept in its rank's storage group alone
    OTHER = enum.auto()
    ESSENTIAL = WEIGHTS | OPTIMIZER | RNG | SHARD | OTHER  # a resume reads it

    OPTIONAL = enum.auto()  # upstream resumes without it, in silence
    TRAINING_STATE = enum.auto()  # scripts delete it on purpose, and keep the model
    EDITABLE = enum.auto()  # its size may change
    INCOMPLETE = enum.auto()  # upstream's mark of a save that has not finished
    RECORD = enum.auto()  # launch-safe's description of this very save
    POSITION = enum.auto()  # one rank's place in the data, which is kept where its RNG state is


@dataclass(frozen=True)
class LoadRequirements:
    """Describes the job that resumes."""

    layout: Layout
    ranks: int
    run: str
    zero: bool = False  # it loads ZeRO shards as they are, so their count must be its own
    deepspeed: bool = False
    verify: bool = False
    converts: bool = False  # it converts the ZeRO shards of another number of ranks
    resizes: bool = False  # it says itself what another number of ranks changes


class Layout:
    """How one library names the files of a checkpoint. Names are relative to it, with `/`.

    One checkpoint can mix layouts, as when Trainer saves through DeepSpeed. So all of them are
    asked about its files, and each must pass over those that it does not know.
    """

    # Patterns of whole names. The group `rank` is the rank that writes the file.
    files: ClassVar[Mapping[str, Role]] = {}
    # A layout that makes whole checkpoints has these two as well.
    kind = ""  # for the manifest
    prefix = ""  # of its folders, before their number

    def step_of(self, folder_name: str) -> int | None:
        match = re.fullmatch(f"{self.prefix}([0-9]+)", folder_name)
        return int(match[1]) if match else None

    def recognizes(self, names: Collection[str]) -> bool:
        """Return whether it made this checkpoint, whatever the folder is called."""
        return False

    def missing(self, names: Collection[str]) -> Iterable[str]:
        """Name what a checkpoint without a manifest lacks, going by what it has."""
        return ()

    def ignores_shards(self, names: Collection[str]) -> bool:
        """Return whether a resume of this checkpoint reads none of its shards."""
        return False

    def has_no_rank(self, names: Collection[str]) -> Iterable[str]:
        """List the files whose `rank` is, in this checkpoint, not a rank of the job."""
        return ()

    def sole_readers(self, names: Collection[str], ranks: int) -> Mapping[str, int]:
        """Map each shard that only one rank reads at a resume to that rank."""
        return {}

    def fixed_ranks(self, names: Collection[str], job: LoadRequirements) -> tuple[int, str] | None:
        """Return the only number of ranks that can load it, and how to get another number."""
        return None

    def cannot_move(self, names: Collection[str], moved: Iterable[str], ranks: int) -> str | None:
        """Say what stays behind if the `moved` files go to another storage group."""
        return None

    def lost_state(self, names: Collection[str], job: LoadRequirements) -> str | None:
        """Say what the job would lose in silence by resuming from it."""
        return None
