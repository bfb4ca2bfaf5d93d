"""What ranks and launchers tell each other about file systems and checkpoints."""

from __future__ import annotations

from dataclasses import dataclass

from launch_safe.protocol.codec import Key, Name


@dataclass(frozen=True)
class ProbeRequest:
    """A rank asks the launchers which nodes share a path."""

    path: str
    token: str  # for the names of the probe files


@dataclass(frozen=True)
class ProbeView:
    """What one node has found at that path."""

    node: int
    seen: list[int]  # nodes whose probe files it sees
    mount_point: str
    mount_type: str


# For the whole launch. The requests are numbered from 1.
STORAGE = Name("storage")
PROBE_COUNT, PROBE_REQUEST = Key[int]("requests"), Key[ProbeRequest]("request")
PROBE = Name("probe")  # of a digest of the path; the keys below are under it
PROBE_ASKED = Key[int]("asked")
PROBE_DEPTH = Key[bool]("depth")  # of a number: some node sees only that many parts of the path
PROBE_BARRIER = Key[bool]("barrier")  # of a word
PROBE_WRITABLE = Key[bool]("writable")
PROBE_LISTER = Key[int]("lister")  # of a folder's depth, and the lowest node seen there
PROBE_VIEW = Key[ProbeView]("view")  # of a node
PROBE_CLEANED = Key[int]("cleaned")
PROBE_DOUBT = Key[ProbeView]("doubt")  # the view that leaves the groups unknown
STORAGE_GROUP = Key[int]("group")  # of a node: the lowest node of its group
STORAGE_GROUP_COUNT = Key[int]("answer")  # 0 if that is unknown, or no node can write
