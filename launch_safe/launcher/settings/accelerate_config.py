"""Accelerate's config file. Accelerate reads it itself, or a clean copy if it could not."""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any

import yaml

from launch_safe.launcher.settings import documents
from launch_safe.launcher.settings.documents import Document
from launch_safe.messages import LaunchError
from launch_safe.topology.records import Wiring

_SWITCHES = ("debug", "same_network", "enable_cpu_affinity", "tpu_use_cluster", "tpu_use_sudo")
FALSE_WORDS = ("false", "no", "off", "n", "f", "0")


def read(path: str) -> Document:
    config = documents.read(path, "the Accelerate config", path.endswith(".json"))
    # Accelerate wants text for these, and YAML makes something else of `no`, `0` and `[0, 1]`.
    mends, gpus = {}, config.settings.get("gpu_ids")
    if config.settings.get("mixed_precision") is False:
        mends["mixed_precision"] = "no"
    if isinstance(gpus, (int, list)):
        mends["gpu_ids"] = ",".join(map(str, gpus if isinstance(gpus, list) else [gpus]))
    return replace(config, settings=config.settings | mends, mended=config.mended or bool(mends))


def with_deepspeed_file(config: Document, path: str) -> Document:
    """In Accelerate 0.25, a path in the config wins over the flag."""
    section = config.settings.get("deepspeed_config") or {}
    if "deepspeed_config_file" not in section:
        return config
    settings = config.settings | {"deepspeed_config": section | {"deepspeed_config_file": path}}
    return replace(config, settings=settings, mended=True)


def copy_to(folder: str, config: Document) -> str:
    with open(os.path.join(folder, "accelerate.yaml"), "w") as copy:
        yaml.safe_dump(config.settings, copy, sort_keys=False)
    return copy.name


@contextlib.contextmanager
def readable(config: Document) -> Iterator[str]:
    """A path from which Accelerate can read these settings."""
    if not config.mended:
        yield config.path
        return
    with tempfile.TemporaryDirectory(prefix="launch-safe-") as folder:
        copy = copy_to(folder, config)
        try:
            yield copy
        except ValueError as error:
            raise ValueError(str(error).replace(copy, config.path)) from error


def wiring(config: Document, loaded: object, flags: Wiring) -> Wiring:
    """`loaded`: Accelerate's reading of the file, with its defaults."""
    values: dict[str, Any] = {}
    for name in (field.name for field in fields(Wiring)):
        value = getattr(loaded, name, None)
        if value in (None, "") or (name, value) == ("num_processes", -1):  # Its "not given".
            continue
        try:
            text = str(value)
            values[name] = text if name == "main_process_ip" else int(text.removesuffix(".0"))
        except ValueError:
            if getattr(flags, name) is None:  # Else it is a placeholder, such as `$NODE_RANK`.
                raise LaunchError(
                    f"{config.place(name)}: {name} is {value!r:.80}. Write a whole number."
                ) from None
    return Wiring(**values)


def doubts(config: Document) -> list[str]:
    """What Accelerate accepts, and takes for something else."""
    found = [
        f"{config.place(name)}: Accelerate takes the text {value!r} for true. Write {name}: false, "
        "without quotes."
        for name in _SWITCHES
        if isinstance(value := config.settings.get(name), str) and value.lower() in FALSE_WORDS
    ]
    twice = Counter(re.findall(r"(?m)^(\w+)\s*:", config.text))
    found += [
        f"{config.place(name)}: {name} is set again, and this line counts. Remove one of them."
        for name, count in twice.items()
        if count > 1
    ]
    if config.settings.get("distributed_type", "") is None:
        found.append(
            f"{config.place('distributed_type')}: distributed_type is empty, and counts as 'NO'. "
            "Name one, such as MULTI_GPU."
        )
    return found


def culprit(config: Document, complaint: str) -> str:
    """The place of the first setting that Accelerate's complaint quotes, or else the file."""
    quotes = []
    for name, value in config.settings.items():
        spellings = (repr(value), f": {value}.") if isinstance(value, str) else ()
        quotes += [
            (complaint.find(s), str(name)) for s in (repr(name), *spellings) if s in complaint
        ]
    return config.place(min(quotes)[1]) if quotes else config.path
