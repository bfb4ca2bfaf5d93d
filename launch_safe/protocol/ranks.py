"""The store keys that ranks read, and the exchanges between ranks outside a checkpoint.

Keys are grouped by their prefix, which also gives their lifetime:

    launch-safe/                    the launch
    launch-safe/restart/N/          the attempt after N restarts; launchers write these
    launch-safe/restart/N/rounds/   the same; ranks write these, under a prefix for each round
"""

from dataclasses import dataclass
from typing import Optional

from launch_safe.protocol.codec import Exchange, Key, Name, TextEnum
from launch_safe.protocol.plan import TaskAssignment

RESTART, ROUNDS = Name("restart"), Name("rounds")
ROUND_COUNT = Key[int]("round-of")  # of a prefix and a rank: how many rounds that rank has begun

# Under any prefix. A counter lets its first caller act for all.
PRINTED = Key[int]("printed")  # of a topic
REMINDED = Key[int]("reminded")  # of a half minute
ARRIVALS = Key[int]("arrivals")  # of a barrier's key


@dataclass(frozen=True)
class Node:
    host: str
    ranks: list[int]


# The lead writes these once, for the launch.
LAYOUT = Key[list[TaskAssignment]]("layout")
NODE = Key[Node]("node")  # of a node
HOST = Key[str]("host-of")  # of a rank

# Launchers write these in each attempt, beside `attempt.RESULT`.
EXITED = Key[bool]("exited")  # of a rank that has exited with 0
ANY_EXITED = Key[int]("any-exited")  # one of those ranks
DIED = Key[bool]("died")  # a rank has failed or a launcher is lost, before or after the result
WRITER_DIED = Key[str]("writer-died")  # the host of a writer process that has died

# `Job.once`, each of the action's name.
ONCE_BEGUN, ONCE_DONE = Key[int]("once-begun"), Key[bool]("once-done")

# `StoreGroup`. ARRIVED to NODE_RESULT are of the number of the group's step.
GROUP = Name("group")
POSITION = Key[str]("at", logged=False)  # of a rank, in the attempt: the step that it has come to
GROUP_FAILED = Key[str]("failed")
ARRIVED = Key[bool]("arrived")
VALUE_COUNT = Key[int]("values", logged=False)
VALUE = Key[tuple[int, object]]("value")  # and of its number: a rank, and what it sends
RESULT = Key[object]("result")
NODE_RESULT = Key[object]("node-result")  # and of a node
HANDED_OVER = Key[bool]("handed-over")  # by all ranks, to their writer processes
ASKED_FIRST = Key[int]("asked-first", logged=False)  # of a name: how many members have asked
WRITERS = Name("writers")  # the prefix under which those take the group's further steps
SAME_TEXT = Exchange[str, bool]("begin")


@dataclass(frozen=True)
class Endpoint:
    address: str
    port: int
    token: str

    def __repr__(self) -> str:
        return f"{self.address} port {self.port}"


CHANNEL = Key[Endpoint]("channel")  # of a transfer: where its receiver listens

# The optional barrier.
OPTIONAL_BARRIER = Name("optional-barrier")
POSITION_COUNTS = Key[dict[str, int]]("counts", logged=False)  # of a rank, in the attempt
PRESENT, PRESENT_COUNT = Key[bool]("present"), Key[int]("present-count")  # the first, of a rank
TIMED_OUT = Key[int]("timed-out")
ABSENT = Key[Optional[int]]("absent")  # a rank that will not come, or None when all have


class BlockOutcome(TextEnum):
    RAISED = "raised"  # a leader's body has raised
    RELEASED = "released"  # it has run a collective, so the others need not wait


# `main_process_first`. A leader has "left" its body, and is "done" once others may build on that.
LEADER_FIRST = Name("main_process_first")
LEADER_IS = Key[bool]("leader-is")  # of one of those two words, and of a rank
FIRST_IS = Key[bool]("first-is")  # of the word: rank 0 is
ALL_ARE = Key[bool]("all-are")  # of the word: every node's leader is
EXIT_CHECK = Key[int]("exit-check")  # of a key and a number
BLOCK_OUTCOME = Key[BlockOutcome]("outcome")
WRITTEN = Key[dict[str, int]]("written")  # the sizes of the files that rank 0 wrote in its body
DATASET_RESULTS = Name("dataset-results")  # of a dataset's fingerprint
RESULT_WRITER = Key[int]("writer")  # of a result's fingerprint: the first rank to ask for it
FIRST_RESULT = Key[tuple[int, str]]("first")  # of a call's number: that rank, and its fingerprint


@dataclass(frozen=True)
class StepDecision:
    steps: int  # until the next decision
    action: int  # 0 for none


# `StepConsensus`.
STOP, STEPS, BATCHES, OWN_LOOP = Name("stop"), Name("steps"), Name("batches"), Name("should-stop")
STOP_REQUEST = Key[bool]("request")  # by itself for any, and of a `StopReason`
# Both are of the decision's number. A poll would wake those who wait in the store for its key.
POLLED_DECISION = Key[StepDecision]("polled", logged=False)
AWAITED_DECISION = Key[StepDecision]("awaited", logged=False)

# The `caches` guard.
DATASET_BUILD = Name("dataset")  # of the cache's folder and the build's number
BUILDER = Key[tuple[int, int]]("builder")  # its rank and its pid
BUILD_SUCCEEDED = Key[bool]("succeeded")

# The `save_on_each_node` guard: what rank 0 has saved through Accelerate.
SAVED_PATH, SAVE_COUNT = Key[bool]("rank-0-saved"), Key[int]("rank-0-saves")  # the first, of a path

# The `nested_launcher` guard.
NESTED_LAUNCH = Name("launcher")  # of a digest of the command
LAUNCHER_COUNT = Key[int]("count")
