"""Config files and arguments as people write them."""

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
    "utf-16-be": lambda text: ("\ufeff" + text).encode("utf-16-be"),
    "comments": lambda text: ("# café\n" + text.replace("\n", "  # x\n")).encode("latin-1"),
    "blank lines": lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
    "tabs": lambda text: text.replace("  ", "\t").replace(" ", "\t").replace("\n", "\t\n").encode(),
}


AWKWARD = [
    *("a b", "it's", '"q"', "$HOME", "`id`", "$(id)", "%j", "--", "", ":", "*", "\\", "é 日本"),
    *("x\n#SBATCH --nodes=99", "a\r\nb", "\udcff", "--mca", "-x", "--dry-run", '"$@"', "!!"),
]


def saved(folder, name, data):
    (folder / name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return str(folder / name)
