"""`save_on_each_node` is set to suit the disk that the output folder is on."""

import pytest
from harness import in_matrix, shared_job, stack


def values(site):
    """Folder and script's value, to the one value that all ranks and libraries found."""
    records = site.records()
    found = {key: {v for r in records for v in r["found"][key]} for key in records[0]["found"]}
    assert all(len(seen) == 1 for seen in found.values()), found
    return [seen.pop() for seen in found.values()]


@shared_job(params=[None, in_matrix("4.36")])
def job(site, version):
    if version:
        site.use(stack(version))
    # The second node's disk remembers that the folder is missing when the first makes it.
    prepare = "ssh n2 test ! -e $LAGGING/new; mkdir $LAGGING/new empty"
    return site.run(f"{prepare}; srun -N2 launch-safe $S/flag.py empty $LAGGING/new $PRIVATE/a/b")


def test_flag_is_true_only_on_private_disks(job):
    assert values(job.site) == [False, False, False, False, True, True]


def test_each_change_is_printed_once(job):
    assert len(job.lines("is false in place of the script's true: all nodes share")) == 1
    assert len(job.lines("is true in place of the script's false: each node has its own")) == 1


def test_the_probe_leaves_nothing_behind(job):
    site = job.site
    assert not [*(site.folder / "empty").iterdir(), *(site.lagging / "new").iterdir()]
    assert not list(site.cluster.root.glob("**/.launch-safe-probe-*"))
    assert not site.private("n1").exists()


def test_accelerators_save_writes_each_nodes_own_path(job):
    assert (job.site.folder / "own-n2" / "saved.pt").exists()
    assert (job.site.folder / "node-1.pt").exists()


@pytest.mark.matrix
def test_partly_shared_disk_gets_one_writer(site):
    site.share_between("n1", "n3")
    assert site.run("srun -N3 launch-safe $S/flag.py $PRIVATE").lines("some nodes share")
    assert values(site) == [False, False]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--save-on-each-node true", [True, True]),
        in_matrix("--no-guard save_on_each_node", [False, True]),
    ],
)
def test_user_may_force_or_keep_the_value(site, flags, expected):
    site.run(f"srun -N2 launch-safe {flags} $S/flag.py out")
    assert values(site) == expected
