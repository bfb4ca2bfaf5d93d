"""Each parser of ours gives a sound result or its own kind of error, and nothing else."""

import contextlib
import io
import json
import pickle
import zipfile

import pytest
from harness import ROOT
from hypothesis import example, given
from hypothesis import strategies as st
from samples import CONFIG, ZERO, saved

from launch_safe import cluster
from launch_safe.checkpoint import files, manifest, validate
from launch_safe.cli import flags
from launch_safe.launcher import config_files
from launch_safe.protocol import codec
from launch_safe.protocol.checkpoint import Manifest
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.runs import state_folder
from launch_safe.submit import args, srun
from launch_safe.topology.hosts import MAX_HOSTS, expand_hostlist, parse_hostfile


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def soup(pieces):
    """Text from a parser's own pieces, which gets further than random letters."""
    piece = st.sampled_from([*pieces.split(), " ", "\n", "\t"])
    return st.lists(st.one_of(piece, piece, piece, st.text(max_size=2)), max_size=16).map("".join)


@st.composite
def damaged(draw, data):
    start = draw(st.integers(0, len(data)))
    junk = draw(st.binary(max_size=8) | st.sampled_from([b"\xff" * 8, b"-1", b"null", b"1e999"]))
    return data[:start] + junk + data[start + draw(st.sampled_from([0, 1, len(junk), 9999])) :]


@given(soup("n gpu [ ] , - 0 1 09 999999 n[1-3] [2,4]"))
def test_fuzz_host_lists(text):
    with contextlib.suppress(LaunchError):
        hosts = expand_hostlist(text)
        assert len(hosts) <= MAX_HOSTS and expand_hostlist(",".join(hosts)) == hosts


@given(soup("n1 n2 slots= max_slots=2 = : :: 2 0 ' # // /* */ ^ - u@"))
@example("n1" + " a=a=a" * 100 + " x")
def test_fuzz_hostfiles(text):
    with contextlib.suppress(LaunchError):
        for host, slots in parse_hostfile(text, "f").items():
            assert slots > 0 and host.split() == [host] and not host.startswith("-")


@given(
    damaged(CONFIG.encode())
    | damaged(ZERO.encode())
    | soup("a: - &a *a <<: [ ] { } , ' \" ? !!int !!bool !!timestamp 2024-13-45 --- /* //").map(
        str.encode
    ),
    st.booleans(),
)
def test_fuzz_configs(folder, data, is_json):
    try:
        assert isinstance(
            config_files.read_document(saved(folder, "f", data), "it", is_json).settings, dict
        )
    except LaunchError as error:
        assert str(folder / "f") in str(error)


@given(st.recursive(st.text('a"\\/*#,]} ') | st.integers(), st.lists, max_leaves=5))
def test_valid_json_is_left_alone(folder, value):
    read = config_files.read_document(
        saved(folder, "f", json.dumps({"a": value})), "it", is_json=True
    )
    assert (read.settings, read.needs_copy) == ({"a": value}, False)


@given(damaged("A=1\r\nB='é'\r\n".encode("utf-16")) | damaged(b"\xef\xbb\xbfA=1\r\nB='2'\r\n"))
def test_fuzz_setup_files(folder, data):
    with contextlib.suppress(LaunchError):
        text = args.read_setup(saved(folder, "f", data))
        assert text.endswith("\n") and not {"\r", "\0"} & set(text)


@given(damaged((ROOT / "tests/support/data/manifest-v1" / files.MANIFEST).read_bytes()))
def test_fuzz_manifests(folder, data):
    saved(folder, files.MANIFEST, data)
    with contextlib.suppress(manifest.Damaged, manifest.Newer):
        read = manifest.read(folder)
        assert codec.loads(Manifest, codec.dumps(read)).files.keys() == read.files.keys()
        assert not any(".." in name.split("/") or name[0] == "/" for name in read.files)


@given(damaged((ROOT / "tests/support/data/events-v1.jsonl").read_bytes()))
def test_fuzz_event_files(folder, data):
    saved(folder, "f", data)
    assert all(isinstance(entry.event.name, str) for entry in state_folder.load(folder / "f"))


def _whole_files():
    header, archive = b'{"w": {"data_offsets": [0, 4]}}', io.BytesIO()
    with zipfile.ZipFile(archive, "w") as file:
        file.writestr(zipfile.ZipInfo("data.pkl"), "x")
    return {
        "a.safetensors": len(header).to_bytes(8, "little") + header + b"1234",
        "a.pt": archive.getvalue(),
        "a.json": b'{"step": [1]}',
        ".metadata": pickle.dumps({"a": [1, b"x", "y"]}),
    }


@pytest.mark.parametrize(("name", "whole"), _whole_files().items(), ids=_whole_files())
@given(st.data())
def test_fuzz_checkpoint_files(folder, name, whole, data):
    def flaw(content):
        saved(folder, name, content)
        return validate.corruption(folder / name, len(content))

    assert flaw(whole) is None
    assert flaw(whole[: data.draw(st.integers(0, len(whole) - 1))])
    assert flaw(data.draw(damaged(whole))) in (None, "is empty", "is cut short or damaged")


def test_a_length_that_no_memory_holds_is_damage(tmp_path):
    saved(tmp_path, ".metadata", pickle.BINBYTES8 + (1 << 60).to_bytes(8, "little"))
    assert validate.corruption(tmp_path / ".metadata", 9) == "is cut short or damaged"


@given(st.lists(soup("- -- -N -vK --nod --wait = : 2 --prefix ' --dry-run t.py"), max_size=6))
def test_fuzz_wrapper_flags(words):
    for program in ("srun", "sbatch", "mpirun"):
        with contextlib.suppress(LaunchError):
            parsed = args.parse(program, [*words, "--", "t.py"])
            assert parsed.launcher()[-1] == "t.py"
            assert len(srun.parse_flags(program, parsed.flags)) <= parsed.flags.count(":") + 1


@given(st.sampled_from(flags.FLAGS), soup("1 0 . - : h m s min e9 nan inf true all ,"))
def test_fuzz_own_flags(flag, text):
    with contextlib.suppress(ValueError):
        value = flag.read(text)
        assert not isinstance(value, float) or 0 < value < float("inf")


@given(soup("login n [ ] 2: 9: 1-3 , @0(5)"), soup("0 1 - ² 99999999999"))
def test_fuzz_open_mpi_variables(hosts, rank):
    env = {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"}
    assert cluster.detect(env | {"OMPI_MCA_orte_node_regex": hosts}).tasks == 2
    with contextlib.suppress(LaunchError):
        assert cluster.detect(env | {"OMPI_COMM_WORLD_RANK": rank}).task >= 0
