import pytest


def values(site):
    """Folder and script's value, to the one value that all ranks and libraries found."""
    records = site.records()
    found = {key: {v for r in records for v in r["found"][key]} for key in records[0]["found"]}
    assert all(len(seen) == 1 for seen in found.values()), found
    return [seen.pop() for seen in found.values()]


@pytest.mark.parametrize("stack", ["current", "old"])
def test_flag_fits_each_disk(site, old_stack, stack):
    if stack == "old":
        site.use(old_stack)
    # The second node's disk remembers that the folder is missing when the first makes it.
    prepare = "ssh n2 test ! -e $LAGGING/new; mkdir $LAGGING/new empty"
    result = site.run(f"{prepare}; srun -N2 launch-safe $S/flag.py empty $LAGGING/new $PRIVATE/a/b")
    assert values(site) == [False, False, False, False, True, True]
    assert len(result.lines("is false in place of the script's true: all nodes share")) == 1
    assert len(result.lines("is true in place of the script's false: each node has its own")) == 1
    assert not [*(site.folder / "empty").iterdir(), *(site.lagging / "new").iterdir()]
    assert not list(site.cluster.root.glob("**/.launch-safe-probe-*"))
    assert not site.private("n1").exists()
    assert (site.folder / "own-n2" / "saved.pt").exists()
    assert (site.folder / "node-1.pt").exists()


def test_partly_shared_disk_gets_one_writer(site):
    site.share_between("n1", "n3")
    assert site.run("srun -N3 launch-safe $S/flag.py $PRIVATE").lines("some nodes share")
    assert values(site) == [False, False]


@pytest.mark.parametrize(
    ("flags", "expected"),
    [("--save-on-each-node true", [True, True]), ("--no-guard save_on_each_node", [False, True])],
)
def test_user_may_force_or_keep_the_value(site, flags, expected):
    site.run(f"srun -N2 launch-safe {flags} $S/flag.py out")
    assert values(site) == expected
