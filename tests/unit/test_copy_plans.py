"""Where the copies of shards go, and how long that takes."""

from collections import Counter

import pytest

from launch_safe.checkpoint.placement import Planner


def shard(rank):
    return f"global_step1/zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"


def plan(nodes, copies, more=()):
    held = {node: dict.fromkeys([shard(node), *more], 1) for node in range(nodes)}
    return Planner(range(nodes), range(nodes)).plan(held, copies)


def offers(plans):
    return sorted({t.number: t for p in plans.values() for t in p.copies}.items())


@pytest.mark.parametrize("copies", [0, 1, 2, 5])
@pytest.mark.parametrize("nodes", [1, 2, 3, 4, 9, 64])
def test_each_shard_gets_its_copies_and_each_disk_an_equal_share(nodes, copies):
    placed = [(name, t.target) for _, t in offers(plan(nodes, copies)) for name in t.files]
    expected = min(copies, nodes - 1)
    assert len(set(placed)) == nodes * expected
    assert all(name != shard(target) for name, target in placed)
    for column in zip(*placed):
        assert set(Counter(column).values()) == {expected}


@pytest.mark.parametrize("copies", [1, 2, 3])
@pytest.mark.parametrize("nodes", [2, 3, 16, 17, 255, 256])
def test_the_rounds_do_not_grow_with_the_nodes(nodes, copies):
    plans, done = plan(nodes, copies), Counter()
    for _, each in offers(plans):
        done[each.source] = done[each.target] = 1 + max(done[each.source], done[each.target])
    assert max(done.values()) <= 3 * copies + 1
    for each in plans.values():  # One order for all, so that none can deadlock.
        numbers = [t.number for t in each.transfers + each.copies]
        assert numbers == sorted(set(numbers))


def test_shards_that_need_node_local_offload_files_are_not_copied():
    plans = plan(2, 1, ["global_step1/offloaded_tensors/rank0/0.tensor.swp"])
    assert not offers(plans) and plans[0].uncopied == "NVMe offload files"


def test_every_disk_gets_all_of_fsdps_shards_without_copies():
    names = [f"optimizer_0/__{rank}_0.distcp" for rank in range(12)]
    plans = Planner(range(12), range(12)).plan({n: {names[n]: 1} for n in range(12)}, 1)
    assert all(each.files.keys() == set(names) and not each.copies for each in plans.values())
