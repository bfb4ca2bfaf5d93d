"""What the layouts say of a checkpoint's files, and that a new one needs only its own class."""

from pathlib import Path

import pytest

from launch_safe.checkpoint import layouts, validate
from launch_safe.checkpoint.errors import CheckpointError
from launch_safe.checkpoint.layouts.base import Layout, LoadRequirements, Role
from launch_safe.checkpoint.placement import Planner
from launch_safe.checkpoint.resume import check_fit
from launch_safe.protocol.checkpoint import Entry, LocalCopy, Manifest

TRAINER = {"model.safetensors", "trainer_state.json", "optimizer.pt", "scheduler.pt"}


def shard(rank, part=0):
    return f"global_step1/zero_pp_rank_{rank}_mp_rank_0{part}_optim_states.pt"


@pytest.mark.parametrize(
    ("names", "ranks"),
    [
        (["rng_state.pth", "rng_state_3.pth", "random_states_2.pkl", "config.json"], [0, 3, 2, None]),
        ([shard(1), "optimizer_0/__5_0.distcp", "optimizer_rank4.bin"], [1, 5, 4]),
        ([shard(1), shard(1, part=1)], [None, None]),
    ],
)  # fmt: skip
def test_writer_of_each_file(names, ranks):
    assert list(layouts.writers(names).values()) == ranks


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        (TRAINER, []),
        (TRAINER - {"scheduler.pt"}, ["scheduler.pt"]),
        ({"model.safetensors", "random_states_1.pkl"}, ["random_states_0.pkl"]),
        (TRAINER | {"optimizer_0/__0_0.distcp"}, ["optimizer_0/.metadata"]),
        (TRAINER | {shard(1)}, ["latest", "the ZeRO shard of rank 0"]),
    ],
)
def test_what_a_checkpoint_without_a_manifest_lacks(names, missing):
    assert layouts.missing(names, layouts.TRAINER) == missing


@pytest.mark.parametrize("extra", [shard(1), "optimizer_rank1.bin"])
def test_shards_refuse_another_number_of_ranks(extra):
    job = LoadRequirements(layouts.TRAINER, 4, "run", zero=True)
    with pytest.raises(CheckpointError, match="sharded over 2 ranks, and this job has 4"):
        check_fit(Path("out"), TRAINER | {extra}, 2, job)


class Tables(Layout):
    """The example of docs/how-it-works.md."""

    files = {r"table_(?P<rank>[0-9]+)\.pt": Role.SHARD}  # noqa: RUF012

    def sole_readers(self, names, ranks):
        return {f"table_{rank}.pt": rank for rank in range(ranks) if f"table_{rank}.pt" in names}


@pytest.fixture
def tables(monkeypatch):
    monkeypatch.setattr(layouts, "ALL", (*layouts.ALL, Tables()))
    layouts._describe.cache_clear()
    yield
    layouts._describe.cache_clear()


def test_a_new_layouts_files_are_validated(tables, tmp_path):
    (tmp_path / "table_0.pt").write_bytes(b"")
    assert validate.scan(tmp_path).bad == {"table_0.pt": "is empty"}


def test_a_new_layouts_shards_stay_with_their_ranks(tables):
    held = {0: {"table_0.pt": 1, "config.json": 1}, 1: {"table_1.pt": 1}}
    plans = Planner(node_of=[0, 1], writer_of=[0, 1]).plan(held)
    assert set(plans[1].files) == {"table_1.pt", "config.json"}
    assert plans[1].elsewhere == {"table_0.pt": 1}


@pytest.mark.parametrize(("extra", "state"), [([], "torn"), (["latest_universal"], "whole")])
def test_lost_shards_do_not_matter_once_a_checkpoint_is_converted(extra, state):
    entries = dict.fromkeys([*TRAINER, *extra], Entry(1))
    record = Manifest("id", "trainer", 1, 4, 0, "run", 1, entries, unlisted_shards=4)
    copies = [LocalCopy(record, entries)]
    assert validate.validate_copies(copies, layouts.TRAINER, all_groups=True).state == state
