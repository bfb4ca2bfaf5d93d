"""Files as people write them, oversized ones, and a fuzz test of each parser of ours."""

import json
import random

import pytest

from launch_safe.topology.hosts import expand_hostlist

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


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("files")


def saved(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return str(folder / name)


def test_stock_accelerate_gets_clean_copies(local):
    saved(local.folder, "zero.json", SAVED_AS["comments"](ZERO))
    saved(local.folder, "c.yaml", SAVED_AS["tabs"](DEEPSPEED))
    local.write(
        "t.py", "import os\nprint(open(os.environ['ACCELERATE_DEEPSPEED_CONFIG_FILE']).read())"
    )
    result = local.run("launch-safe --via accelerate --config_file c.yaml t.py")
    assert result.json() == json.loads(ZERO)


def test_host_lists_match_scontrol(site):
    rng = random.Random(0)

    def span():
        low, width = rng.choice([0, 1, 8, 9, 98, 999, rng.randrange(10**6)]), rng.randrange(5)
        high = rng.choice(["", f"-{low + rng.randrange(4):0{rng.choice([0, width])}}"])
        return f"{low:0{width}}{high}"

    def entry():
        words = ["n", "gpu-", "r1n", "a.b_", "N0", "7"]
        ranges = (",".join(span() for _ in range(rng.randint(1, 3))) for _ in range(3))
        parts = [f"{rng.choice(words)}[{text}]" for text in ranges][: rng.randrange(4)]
        return "".join(parts) or rng.choice(words) + rng.choice(["", "01", "9", "-ib"])

    lists = [rng.choice(", ").join(entry() for _ in range(rng.randint(1, 4))) for _ in range(150)]
    site.write("lists", "\n".join(lists) + "\n")
    line = 'while read -r list; do echo $(scontrol show hostnames "$list"); done <lists >hosts'
    site.run(line)
    for text, hosts in zip(lists, (site.folder / "hosts").read_text().split("\n")):
        assert expand_hostlist(text) == hosts.split(), text
