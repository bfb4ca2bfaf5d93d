"""The caches of `datasets` on two nodes. Locks on the lagging disk hold within one node only."""

import pytest
from harness import shared_job

ROWS = 1000
DOUBLED = ROWS * (ROWS - 1)


def run(site, scenarios, flags=""):
    """The output, what each rank got, and which ranks did the work."""
    site.write("rows.jsonl", "".join(f'{{"x": {x}}}\n' for x in range(ROWS)))
    result = site.run(f"srun -N2 launch-safe {flags} $S/dataset_caches.py {scenarios}")
    records = site.records()
    got = {name: [record[name] for record in records] for name in scenarios.split()}
    work = {path.name[5:]: sorted(path.read_text()) for path in site.folder.glob("work-*")}
    return result, got, work


@shared_job
def job(site):
    return run(site, "together from_file unhashable")


def test_one_node_builds_a_dataset_for_both(job):
    _, got, work = job
    assert (got["together"], got["from_file"]) == ([100] * 2, [ROWS] * 2)
    assert len(work["together"]) == 1


def test_a_map_that_misses_its_cache_is_reported(job):
    result, got, work = job
    assert (got["unhashable"], work["unhashable"]) == ([DOUBLED] * 2, ["0", "1"])
    (warning,) = result.lines("launch-safe: warning")
    assert "rank 1 (n2) missed the datasets cache that rank 0 (n1) filled" in warning


@pytest.mark.matrix
def test_what_is_no_race_and_no_miss_is_left_alone(site):
    result, got, work = run(site, "alone private failing hashable named sharded overtaken")
    assert not result.lines("launch-safe: warning")
    assert (got["alone"], work["alone"]) == ([None, 100], ["1"])
    assert (got["private"], work["private"]) == ([100] * 2, ["0", "1"])
    assert set(got["failing"]) == {"DatasetGenerationError", 100}
    assert got["hashable"] == got["named"] == [DOUBLED] * 2
    assert work["hashable"] == work["named"] == ["0"]
    assert (sum(got["sharded"]), work["sharded"]) == (DOUBLED, ["0", "1"])


@pytest.mark.matrix
def test_without_the_guards_both_nodes_build_and_nothing_is_said(site):
    result, _, work = run(site, "together unhashable", "--no-guard caches,main_process_first")
    assert work["together"] == work["unhashable"] == ["0", "1"]
    assert not result.lines("missed the datasets cache")
