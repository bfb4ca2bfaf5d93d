"""Saves in the background: their files, what waits for them, and what rules them out."""

import json
import re
import zipfile

import pytest
import torch
from harness import by_hand, in_matrix, shared_job
from runs import Runs, commits

MATRIX = pytest.mark.matrix
ONE, ON = "launch-safe --cpu --num_processes 1", "--background-saves on"
USES = [
    *("open", "rotated", "isdir", "exists", "stat", "listdir", "glob", "fwalk", "disk_usage"),
    *("torch", "safetensors", "safe_open", "save_file", "program"),
]


def in_background(site, out):
    """The steps that were committed in the background."""
    return [event["step"] for event in commits(site, out) if event.get("pause")]


def written_by_ranks(site, checkpoint):
    """Name the files with tensors that the ranks did not leave to the writer process."""
    deferred = {site.folder / line for line in (site.folder / "deferred.txt").read_text().split()}
    paths = set((site.folder / checkpoint).rglob("*")) - deferred
    return [p.name for p in paths if p.suffix in (".pt", ".bin", ".safetensors", ".distcp")]


def contents(path):
    """torch names the folder inside its archive after the file, or `archive` for a stream."""
    if path.name.startswith("rng_state"):
        return torch.load(path, weights_only=False)["cpu"].tolist()
    if path.name == "adapter_config.json":  # Its keys have no fixed order.
        return json.loads(path.read_text())
    if path.suffix == ".distcp" or not zipfile.is_zipfile(path):
        return path.read_bytes()
    with zipfile.ZipFile(path) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def differing(stock, ours):
    """Name the files of a checkpoint that have other contents or rights in ours."""
    found = []
    for path in filter(lambda path: path.is_file(), stock.rglob("*")):
        other = ours / path.relative_to(stock)
        # These hold the folder's name, the time, or a save's random id.
        varies = path.name in ("training_args.bin", "trainer_state.json", ".metadata")
        same = varies or contents(path) == contents(other)
        if not same or path.stat().st_mode != other.stat().st_mode:
            found.append(path.name)
    return found


@shared_job
def forced(local):
    runs = Runs(
        local,
        f"{ONE} {ON}",
        "background",
        plain={"out": "plain"},
        last={"out": "last", "max_steps": 6, "save_steps": 2, "resume": "plain/checkpoint-2"},
        uses={"out": "uses", "save_steps": 1, "max_steps": 15, "uses": USES, "save_total_limit": 1},
        callback={"out": "callback", "reader": "callback"},
        subclass={"out": "subclass", "reader": "subclass"},
        pushes={"out": "pushes", "pushes": True},
        best={"out": "best", "best": True, "save_total_limit": 1},
        limited={"out": "limited", "save_total_limit": 2},
        held={"out": "held", "max_steps": 8, "hold": 3, "then": "resume"},
    )
    runs.report = local.run("launch-safe report")
    return runs


def test_all_saves_but_the_last_are_in_the_background(forced):
    assert in_background(forced.site, "plain") == [2, 4]
    assert len(commits(forced.site, "plain")) == 3
    assert written_by_ranks(forced.site, "plain/checkpoint-2") == []


def test_a_resume_from_one_ends_on_the_same_weights(forced):
    assert forced.outcome("last") == (2, forced.agreed("plain", "weights"))


def test_code_that_uses_the_folder_waits_for_the_commit(forced):
    assert len(in_background(forced.site, "uses")) == len(USES)
    assert forced.agreed("uses", "found") == dict.fromkeys(USES, True)


def test_a_callback_finds_the_folder_and_its_file_joins_the_manifest(forced):
    assert in_background(forced.site, "callback") == [2, 4]
    assert "size.txt" in (forced.site.folder / "callback/checkpoint-2/launch-safe.json").read_text()


def test_a_subclass_reads_back_what_it_has_just_saved(forced):
    assert in_background(forced.site, "subclass") == [2, 4]


def test_the_push_to_the_hub_follows_the_commit(forced):
    pushes = [[step, f"pushes/checkpoint-{step}", True] for step in (2, 4, 6)]
    assert forced.agreed("pushes", "pushed") == pushes


@pytest.mark.parametrize(("out", "kept"), [("best", [4]), ("limited", [4, 6])])
def test_rotation_keeps_what_upstreams_would(forced, out, kept):
    left = sorted(path.name for path in (forced.site.folder / out).iterdir())
    assert left == [f"checkpoint-{step}" for step in kept]


def test_training_goes_on_while_the_writer_is_busy_and_no_save_is_dropped(forced):
    saves = {event["step"]: event for event in commits(forced.site, "held")}
    assert sorted(saves) == [2, 4, 6, 8]
    assert saves[4]["seconds"] > saves[4]["pause"] + 1


def test_the_buffer_goes_with_the_training(forced):
    assert forced.agreed("plain", "buffers") == 0


def test_report_shows_the_pause_and_the_time_to_the_commit(forced):
    (line,) = forced.report.lines("a mean save")
    pause, to_commit = map(float, re.findall(r"([\d.]+) s", line))
    assert 0 < pause < to_commit


@shared_job
def automatic(local):
    large = {"large": True, "max_steps": 2, "save_steps": 1}
    return Runs(
        local,
        ONE,
        "background",
        small={"out": "small"},
        large={"out": "large", **large},
        callback={"out": "callback", "reader": "callback", **large},
        again={"out": "large", **large},
    )


def test_by_default_only_a_large_save_goes_to_the_background(automatic):
    assert in_background(automatic.site, "small") == []
    assert in_background(automatic.site, "large") == [1]  # and not when it replaces that one
    assert len(automatic.result.lines("written in the background")) == 1


def test_by_default_a_callback_keeps_saves_in_the_foreground(automatic):
    assert in_background(automatic.site, "callback") == []
    (line,) = automatic.result.lines("in the foreground")
    assert "the callback Reads" in line


@MATRIX
@pytest.mark.parametrize(
    ("flag", "reader", "says"),
    [("", "subclass", ["Rereads._save"]), ("--background-saves off", None, [])],
)
def test_a_subclass_or_the_flag_keeps_them_there_too(local, flag, reader, says):
    run = {"out": "out", "large": True, "max_steps": 3, "save_steps": 1, "reader": reader}
    lines = Runs(local, f"{ONE} {flag}", "background", a=run).result.lines("in the foreground")
    assert in_background(local, "out") == [] and len(commits(local, "out")) == 3
    assert len(lines) == len(says) and all(map(str.__contains__, lines, says))


@MATRIX
@pytest.mark.parametrize("any_stack", [None, "4.36"], indirect=True)
def test_one_process_writes_the_same_contents_as_stock(local, any_stack):
    if any_stack:
        local.use(any_stack)
    cases = {"plain": {}, "half": {"bf16": True, "optim": "adafactor"}}
    cases |= {"pickled": {"save_safetensors": False}} if any_stack else {"lora": {"lora": True}}
    for home, launcher in (
        ("stock", ONE.replace("launch-safe", "accelerate launch")),
        ("ours", f"{ONE} {ON}"),
    ):
        given = {name: {"out": f"{home}/{name}", **run} for name, run in cases.items()}
        Runs(local, launcher, "background", **given)
    for name in cases:
        assert in_background(local, f"ours/{name}") == [2, 4]
        assert written_by_ranks(local, f"ours/{name}/checkpoint-2") == []
        folders = (local.folder / home / name / "checkpoint-4" for home in ("stock", "ours"))
        assert differing(*folders) == []


ENGINES = {
    "ddp": {"ddp": {}, "lora": {"lora": True}},
    "zero": {"zero2": {"zero": 2}, "zero3": {"zero": 3}},
    "fsdp": {
        f"fsdp{version}{state}": {"fsdp": version, "state": state}
        for version in (1, 2)
        for state in ("SHARDED", "FULL")
    },
}


@pytest.mark.parametrize("engine", [*map(in_matrix, ENGINES)])
def test_several_ranks_write_the_same_contents_as_in_the_foreground(local, engine):
    """Stock's own saves of FSDP lose parts that the guards keep, so they are no reference."""
    for mode in ("off", "on"):
        given = {name: {"out": f"{mode}/{name}", **run} for name, run in ENGINES[engine].items()}
        launcher = f"launch-safe --preload --num_processes 2 --background-saves {mode}"
        Runs(local, launcher, "background", **given)
    for name in ENGINES[engine]:
        assert in_background(local, f"on/{name}") == [2, 4]
        assert written_by_ranks(local, f"on/{name}/checkpoint-2") == []
        folders = (local.folder / mode / name / "checkpoint-4" for mode in ("off", "on"))
        assert [file for file in differing(*folders) if "launch-safe" not in file] == []


@MATRIX
def test_two_nodes_write_the_same_contents_as_stock(site):
    site.run(f"""{by_hand(2)} $S/background.py a=\\{{\\"out\\":\\"stock\\"\\}}'""")
    Runs(
        site,
        f"srun -N2 launch-safe --state-dir state {ON}",
        "background",
        a={"out": "$PRIVATE/ours"},
    )
    assert in_background(site, "ours") == [2, 4]
    for host in ("n1", "n2"):
        ours = site.private(host) / "ours/checkpoint-4"
        (ours / "model.safetensors").chmod(0o600)  # A copy from another node follows the umask.
        assert differing(site.folder / "stock/checkpoint-4", ours) == []


@MATRIX
@pytest.mark.parametrize(("flag", "count"), [("", 0), (ON, 3)])
def test_save_state_goes_to_the_background_only_if_asked(local, flag, count):
    given = {"a": {"out": "a"}, "b": {"out": "b", "steps": 4}, "c": {"out": "b", "load": True}}
    runs = Runs(local, f"launch-safe --preload --num_processes 2 {flag}", "states", **given)
    assert len(in_background(local, "a/checkpoints")) == count
    assert [path.name for path in local.folder.glob("a/checkpoints/*")] == ["checkpoint_2"]
    assert runs.outcome("c") == (4, runs.agreed("a", "weights"))


@MATRIX
def test_a_file_that_all_ranks_save_is_whole(local):
    local.run(f"launch-safe --preload --num_processes 2 {ON} $S/same_file.py")
    assert len(in_background(local, "out")) == 12
    assert [record["found"] for record in local.records()] == [[True] * 12] * 2
