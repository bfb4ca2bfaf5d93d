"""Files as people write them, oversized ones, and a fuzz test of each parser of ours."""

import base64
import contextlib
import io
import json
import pickle
import subprocess
import zipfile

import pytest
import yaml
from harness import ROOT
from hypothesis import example, given
from hypothesis import strategies as st

from launch_safe import cluster
from launch_safe.checkpoint import files, manifest, validate
from launch_safe.cli import flags
from launch_safe.launcher import accelerate_cli, config_files
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.runs import event_file
from launch_safe.submit import args, srun
from launch_safe.topology.hosts import MAX_HOSTS, expand_hostlist, parse_hostfile
from launch_safe.util import textfile

CONFIG = """\
distributed_type: MULTI_GPU
mixed_precision: 'no'
num_machines: 2
num_processes: 4
main_process_port: 29600
gpu_ids: '0,1'
use_cpu: false
dynamo_config:
  dynamo_backend: EAGER
"""
ZERO = (
    '{\n  "zero_optimization": {"stage": 3},\n  "wandb": {"project": "1", "group": "a//b,]#"}\n}\n'
)
DEEPSPEED = """\
distributed_type: DEEPSPEED
num_processes: 1
deepspeed_config:
  deepspeed_config_file: zero.json
"""
SAVED_AS = {
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "comments": lambda text: ("# café\n" + text.replace("\n", "  # x\n")).encode("latin-1"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "tabs": lambda text: text.replace("  ", "\t").replace(" ", "\t").replace("\n", "\t\n").encode(),
}
BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def saved(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return str(folder / name)


def job(*words):
    """All that a launcher takes from its command line and its files."""
    args = accelerate_cli.parser().parse_args([*words, "train.py"])
    wanted, resolved = accelerate_cli.read_request(args), accelerate_cli.resolve(args)
    with accelerate_cli.environment({}):
        return (
            wanted,
            resolved.mode,
            resolved.on_cpu,
            accelerate_cli.build_environment(resolved, True),
        )


def configured(folder, data, name="c.yaml"):
    return job("--config_file", saved(folder, name, data))


@pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)
def test_however_it_is_saved(save, folder):
    clean = configured(folder, CONFIG)
    assert clean[0].config.main_process_port == 29600
    assert configured(folder, save(CONFIG)) == clean
    assert configured(folder, save(json.dumps(yaml.safe_load(CONFIG), indent=2)), "c.json") == clean

    path = saved(folder, "zero.json", save(ZERO))
    given, warnings = config_files.prepare_deepspeed_config(path)
    seen = (folder / "zero.json").read_text() if given == path else base64.urlsafe_b64decode(given)
    assert (json.loads(seen), warnings) == (json.loads(ZERO), [])

    hosts = textfile.read(saved(folder, "hosts", save("n1 slots=2\nn2 slots=3\n")), "", 1000)
    assert parse_hostfile(hosts.decode(errors="replace"), "hosts") == {"n1": 2, "n2": 3}

    setup = args.read_setup(saved(folder, "setup", save("export A=1\nB=2\n")))
    words = [word for line in setup.split("\n") for word in line.partition("#")[0].split()]
    assert words == ["export", "A=1", "B=2"] and "\r" not in setup


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        (": 4", ": '4'"),
        ("29600", '"29600"'),
        ("'no'", "no"),
        (": 2", ":\xa02"),
        (": 4", ": 4.0"),
        ("'0,1'", "[0, 1]"),
    ],
)
def test_values_as_people_type_them(clean, typed, folder):
    assert configured(folder, CONFIG.replace(clean, typed)) == configured(folder, CONFIG)


def test_a_flag_stands_in_for_a_placeholder(folder):
    path = saved(folder, "c.yaml", CONFIG + "machine_rank: $NODE_RANK")
    assert job("--config_file", path, "--machine_rank", "1")[0].merged.machine_rank == 1


def test_a_setting_given_twice(folder, capfd):
    assert configured(folder, CONFIG + "num_processes: 2")[0].config.num_processes == 2
    assert "c.yaml, line 10: num_processes is set again" in capfd.readouterr().err


def test_a_mistyped_count_in_a_hostfile():
    with pytest.raises(LaunchError, match=r"hosts, line 2: .*'slot' is no setting"):
        parse_hostfile("n1 max_slots=8 slots=2\nn2 slot=8", "hosts")


def test_quoted_switches(folder, capfd):
    assert not configured(folder, "distributed_type: 'NO'\nuse_cpu: 'false'\ndebug: 'false'")[2]
    assert "c.yaml, line 3: Accelerate takes the text 'false' for true" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("clean", "typed", "message"),
    [
        (": 4", ": four", "c.yaml, line 4: num_processes is 'four'"),
        (": 4", ":4", "c.yaml is not valid YAML: line 4, 'num_processes:4'"),
        ("'0,1'", "'0,1", "c.yaml is not valid YAML: line 6"),
        ("use_cpu:", "\tuse_gpu:", "c.yaml is not valid YAML: line 7"),
        ("use_cpu: ", "use_gpu:\t", r"c.yaml, line 7\): .*c.yaml had unknown keys"),
        ("MULTI_GPU", "MULTI", r"c.yaml, line 1\): 'MULTI' is not"),
        ("'no'", "fp17", r"c.yaml, line 2\): .*fp17"),
        ("use_cpu", "\0", "c.yaml, line 7: this is not text"),
    ],
)
def test_a_fault_in_a_config_is_given_with_its_line(clean, typed, message, folder):
    with pytest.raises(LaunchError, match=message):
        configured(folder, CONFIG.replace(clean, typed))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (ZERO.replace("3", '"3"'), 'zero.json, line 2: "stage" is the text "3"'),
        (ZERO.replace("3", "True"), "zero.json is not valid JSON: line 2"),
        ("[" * 90_000, "zero.json is nested too deeply"),
    ],
    ids=["quoted", "python", "deep"],
)
def test_a_deepspeed_config_that_the_script_may_not_read_gets_a_warning(text, message, folder):
    path = saved(folder, "zero.json", text)
    given, (warning,) = config_files.prepare_deepspeed_config(path)
    assert given == path and message in warning


@pytest.mark.matrix
def test_accelerate_0_25_gets_the_clean_deepspeed_config(folder, old_stack):
    saved(folder, "zero.json", SAVED_AS["bom"](ZERO))
    saved(folder, "c.yaml", DEEPSPEED)
    code = """
from launch_safe.launcher.settings import bridge
args = bridge.parser().parse_args(["--config_file", "c.yaml", "t.py"])
flags = bridge.clean_files(args, bridge.resolve(args), ".")
print(bridge.resolve(bridge.parser().parse_args([*flags, "t.py"])).args.deepspeed_config_file)"""
    path = subprocess.check_output([old_stack / "python", "-c", code], cwd=folder, text=True)
    assert json.loads((folder / path.strip()).read_text()) == json.loads(ZERO)


def test_accelerate_reads_a_mended_deepspeed_config(folder):
    from accelerate.utils.deepspeed import HfDeepSpeedConfig

    path = saved(folder, "zero.json", "\ufeff/* a\nb */" + ZERO.replace("3}", "3, // c\n}"))
    env = job("--use_deepspeed", "--deepspeed_config_file", path)[3]
    assert HfDeepSpeedConfig(env[config_files.DEEPSPEED_VARIABLE]).config == json.loads(ZERO)


@pytest.mark.parametrize(
    "text",
    [BOMB, BOMB.replace("[x, x]", "{x: 1}").replace("[", "{<<: [").replace("]", "]}"), "a: &a [*a]"]
    + ["#" * 100_001],
    ids=["aliases", "merges", "circle", "long"],
)
def test_an_oversized_config_is_refused(text, folder):
    with pytest.raises(LaunchError, match="over the limit of 100 kB"):
        configured(folder, text)


def test_other_oversized_files_are_refused(tmp_path):
    with pytest.raises(LaunchError, match="over the limit of 100 kB"):
        args.read_setup("/dev/zero")
    with pytest.raises(LaunchError, match="over the limit of 100 kB"):
        config_files.prepare_deepspeed_config(saved(tmp_path, "zero.json", " " * 100_001))
    with (tmp_path / files.MANIFEST).open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(manifest.Damaged, match="over 32 MB"):
        manifest.read(tmp_path)


# Each parser gives a sound result or its own kind of error, and nothing else.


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
    assert (read.settings, read.mended) == ({"a": value}, False)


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
        assert manifest.Manifest.from_json(read.to_json()).files.keys() == read.files.keys()
        assert not any(".." in name.split("/") or name[0] == "/" for name in read.files)


@given(damaged((ROOT / "tests/support/data/events-v1.jsonl").read_bytes()))
def test_fuzz_event_files(folder, data):
    saved(folder, "f", data)
    assert all(isinstance(event["event"], str) for event in event_file.read(folder / "f"))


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
            if parsed := args.parse(program, [*words, "--", "t.py"]):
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
