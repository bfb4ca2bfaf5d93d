"""Two ranks load one model's custom code."""

import os
import shutil
from pathlib import Path

from forks import Fork, pause_once, report
from transformers import dynamic_module_utils as upstream

FILES = {
    "modeling.py": "from .layers import SIZE\nclass Model:\n    size = SIZE\n",
    "layers.py": "from .sizes import SIZE\n",
    "sizes.py": "SIZE = 7\n",
}


def write(folder, files):
    folder.mkdir(parents=True)
    for name, text in files.items():
        (folder / name).write_text(text)


def on_hub(name):
    """As a download leaves it."""
    repository, commit = Path(os.environ["HF_HOME"], "hub", f"models--org--{name}"), "a" * 40
    write(repository / "refs", {"main": commit})
    write(repository / "snapshots" / commit, FILES)
    return f"org/{name}"


def load(model, *pauses):
    for place in pauses:
        pause_once(*place)
    return upstream.get_class_from_dynamic_module("modeling.Model", model).size


def local_file_emptied():
    """Both find it missing, and the slower one starts its copy when the other is done."""
    write(Path("model"), {"modeling.py": "class Model:\n    size = 7\n"})
    slow = Fork(load, "model", (shutil, "_samefile"), (os, "sendfile"))
    assert slow.next() == "paused"
    fast = Fork(load, "model", (upstream, "get_class_in_module"))
    assert fast.next() == slow.resume() == "paused"
    return [fast.resume(), slow.resume()]


def overtake(model, place):
    slow = Fork(load, model, place)
    assert slow.next() == "paused"
    return [Fork(load, model).next(), slow.resume()]


def hub_file_half_copied():
    return overtake(on_hub("half"), (os, "sendfile"))


def hub_import_not_yet_copied():
    copying_sizes = (shutil, "_samefile", lambda source, _: str(source).endswith("sizes.py"))
    return overtake(on_hub("deep"), copying_sizes)


report(local_file_emptied, hub_file_half_copied, hub_import_not_yet_copied)
