"""Config files, hostfiles and setup files as people write them, and oversized ones."""

import base64
import json
import os
import subprocess

import pytest
import yaml
from samples import CONFIG, DEEPSPEED, SAVED_AS, ZERO, saved

from launch_safe.checkpoint import files, manifest
from launch_safe.launcher import accelerate_cli, config_files
from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.submit import args
from launch_safe.topology.hosts import parse_hostfile
from launch_safe.util import textfile

BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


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


however_saved = pytest.mark.parametrize("save", SAVED_AS.values(), ids=SAVED_AS)


@however_saved
def test_accelerates_config_however_it_is_saved(save, folder):
    clean = configured(folder, CONFIG)
    assert clean[0].config.main_process_port == 29600
    assert configured(folder, save(CONFIG)) == clean
    assert configured(folder, save(json.dumps(yaml.safe_load(CONFIG), indent=2)), "c.json") == clean


@however_saved
def test_deepspeeds_config_however_it_is_saved(save, folder):
    path = saved(folder, "zero.json", save(ZERO))
    given, warnings = config_files.prepare_deepspeed_config(path)
    seen = (folder / "zero.json").read_text() if given == path else base64.urlsafe_b64decode(given)
    assert (json.loads(seen), warnings) == (json.loads(ZERO), [])


@however_saved
def test_a_hostfile_however_it_is_saved(save, folder):
    hosts = textfile.read(saved(folder, "hosts", save("n1 slots=2\nn2 slots=3\n")), "", 1000)
    assert parse_hostfile(hosts, "hosts") == {"n1": 2, "n2": 3}


@however_saved
def test_a_setup_file_however_it_is_saved(save, folder):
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


def test_a_setup_file_keeps_bytes_of_another_encoding(folder):
    assert os.fsencode(args.read_setup(saved(folder, "setup", b"A=caf\xe9"))) == b"A=caf\xe9\n"


def test_a_setup_file_that_is_cut_inside_a_character_is_refused(folder):
    with pytest.raises(LaunchError, match="this is not text"):
        args.read_setup(saved(folder, "setup", "A=1".encode("utf-16")[:-1]))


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
from launch_safe.launcher import accelerate_cli as cli
args = cli.parser().parse_args(["--config_file", "c.yaml", "t.py"])
flags = cli.clean_files(args, cli.resolve(args), ".")
print(cli.resolve(cli.parser().parse_args([*flags, "t.py"])).args.deepspeed_config_file)"""
    path = subprocess.check_output([old_stack / "python", "-c", code], cwd=folder, text=True)
    assert json.loads((folder / path.strip()).read_text()) == json.loads(ZERO)


def test_accelerate_reads_a_repaired_deepspeed_config(folder):
    from accelerate.utils.deepspeed import HfDeepSpeedConfig

    path = saved(folder, "zero.json", "\ufeff/* a\nb */" + ZERO.replace("3}", "3, // c\n}"))
    env = job("--use_deepspeed", "--deepspeed_config_file", path)[3]
    assert HfDeepSpeedConfig(env[accelerate_cli.DEEPSPEED_VARIABLE]).config == json.loads(ZERO)


@pytest.mark.parametrize(
    "text",
    [BOMB, BOMB.replace("[x, x]", "{x: 1}").replace("[", "{<<: [").replace("]", "]}"), "a: &a [*a]"]
    + ["#" * 100_001],
    ids=["aliases", "merges", "circle", "long"],
)
def test_an_oversized_config_is_refused(text, folder):
    with pytest.raises(LaunchError, match="over the limit of 100 kB"):
        configured(folder, text)


def test_an_oversized_setup_file_is_refused():
    with pytest.raises(LaunchError, match="over the limit of 100 kB"):
        args.read_setup("/dev/zero")


def test_an_oversized_deepspeed_config_is_refused(tmp_path):
    with pytest.raises(LaunchError, match="over the limit of 100 kB"):
        config_files.prepare_deepspeed_config(saved(tmp_path, "zero.json", " " * 100_001))


def test_an_oversized_manifest_is_refused(tmp_path):
    with (tmp_path / files.MANIFEST).open("wb") as file:
        file.truncate(1 << 40)
    with pytest.raises(manifest.Damaged, match="over 32 MB"):
        manifest.read(tmp_path)
