"""Reads Accelerate's and DeepSpeed's config files, and names the line of what is wrong.

Accelerate and the ranks read these files themselves, or a clean copy where they could not. A script
may never open DeepSpeed's, so a fault in that one is only a warning.
"""

from __future__ import annotations

import base64
import contextlib
import json
import os
import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from typing import Any

import yaml

from launch_safe.protocol.exit_codes import LaunchError
from launch_safe.protocol.plan import DistributedFlags
from launch_safe.util import textfile
from launch_safe.util.paths import absolute

MAX_BYTES = 100_000
_STRING = r'"(?:\\.|[^"\\\n])*"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[]}}])")
_SWITCHES = ("debug", "same_network", "enable_cpu_affinity", "tpu_use_cluster", "tpu_use_sudo")
FALSE_WORDS = ("false", "no", "off", "n", "f", "0")
_QUOTED = re.compile(r'"(\w+)"\s*:\s*"(-?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?|true|false)"', re.I)
_TEXT_SETTINGS = ("name", "path", "dir", "file", "project", "group", "team", "key", "workspace")


class Malformed(LaunchError):
    """The file was read, and is not the YAML or JSON that it should be."""


@dataclass(frozen=True)
class Document:
    path: str
    text: str
    settings: dict[object, Any]
    needs_copy: bool  # Accelerate could not read the file as it is.

    def place(self, name: object) -> str:
        """Return the file, and the line that sets `name`. Of several, the last one counts."""
        key = re.compile(rf"""(?<![\w-]){re.escape(str(name))}["']?\s*:""")
        lines = enumerate(self.text.split("\n"), 1)
        found = [number for number, line in lines if key.search(line.partition("#")[0])]
        return f"{self.path}, line {found[-1]}" if found else self.path

    def culprit(self, error: str) -> str:
        """Return the place of the first setting that Accelerate's error quotes, or the file."""
        quotes = []
        for name, value in self.settings.items():
            values = (repr(value), f": {value}.") if isinstance(value, str) else ()
            quotes += [(error.find(s), str(name)) for s in (repr(name), *values) if s in error]
        return self.place(min(quotes)[1]) if quotes else self.path


def read_document(path: str, what: str, is_json: bool) -> Document:
    text = textfile.read(path, what, MAX_BYTES)
    try:
        parsed, settings = (_json if is_json else _yaml)(text, path)
    except RecursionError:
        raise Malformed(f"{path} is nested too deeply to be {what}.") from None
    if not isinstance(settings, dict):
        raise Malformed(f"{path} holds no `name: value` settings. Check that it is {what}.")
    with open(path, encoding="utf-8", errors="surrogateescape") as file:
        return Document(path, parsed, settings, needs_copy=parsed != file.read(MAX_BYTES))


def _json(text: str, path: str) -> tuple[str, object]:
    """Blank out comments and last commas, and parse. hjson would take `False` for text."""
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    try:
        return text, json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise _malformed(path, "JSON", text, error.lineno, cause) from None
    except ValueError as error:
        raise Malformed(f"{path} has a value that cannot be read: {error}") from None


def _yaml(text: str, path: str) -> tuple[str, object]:
    try:
        with contextlib.suppress(yaml.YAMLError):
            return text, _load_yaml(text, path)
        text = text.expandtabs(2).replace("\N{NO-BREAK SPACE}", " ")
        return text, _load_yaml(text, path)
    except yaml.MarkedYAMLError as error:
        mark, start = error.problem_mark, error.context_mark
        if start and mark and (mark.index >= len(text) or "simple key" in str(error.context)):
            mark = start  # What was begun there is never finished.
        cause = ", ".join(filter(None, (error.context, error.problem)))
        raise _malformed(path, "YAML", text, mark.line + 1 if mark else 1, cause) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise _malformed(path, "YAML", text, line, error.reason) from None
    except (ValueError, LookupError, AttributeError, OverflowError) as error:
        raise Malformed(f"{path} has a value that cannot be read ({error}). Quote it.") from None


def _load_yaml(text: str, path: str) -> object:
    """Measure the aliases, which can stand for gigabytes, and then parse."""
    size, waiting = 0, [yaml.compose(text, yaml.SafeLoader)]
    while waiting and (node := waiting.pop()):
        size += len(node.value)
        if size > MAX_BYTES:
            raise LaunchError(
                f"{path}: with its aliases written out, the file is over the limit of "
                f"{MAX_BYTES // 1000} kB. Use fewer of them."
            )
        if isinstance(node, yaml.MappingNode):
            waiting += (part for pair in node.value for part in pair)
        elif isinstance(node, yaml.SequenceNode):
            waiting += node.value
    return yaml.safe_load(text)


def _malformed(path: str, language: str, text: str, line: int, cause: str) -> Malformed:
    seen = "".join(text.split("\n")[line - 1 : line]).strip()[:80]
    return Malformed(
        f"{path} is not valid {language}: line {line}, {seen!r}: {cause}. Correct that line or the "
        "one before it."
    )


def read_accelerate_config(path: str) -> Document:
    config = read_document(path, "the Accelerate config", path.endswith(".json"))
    # Accelerate wants text for these, and YAML makes something else of `no`, `0` and `[0, 1]`.
    fixes: dict[object, str] = {}
    if config.settings.get("mixed_precision") is False:
        fixes["mixed_precision"] = "no"
    if isinstance(gpus := config.settings.get("gpu_ids"), (int, list)):
        fixes["gpu_ids"] = ",".join(map(str, gpus if isinstance(gpus, list) else [gpus]))
    return replace(config, settings=config.settings | fixes, needs_copy=True) if fixes else config


def with_deepspeed_file(config: Document, path: str) -> Document:
    """Replace the config's own path, which in Accelerate 0.25 wins over the flag."""
    section = config.settings.get("deepspeed_config") or {}
    if "deepspeed_config_file" not in section:
        return config
    settings = config.settings | {"deepspeed_config": section | {"deepspeed_config_file": path}}
    return replace(config, settings=settings, needs_copy=True)


def copy_to(folder: str, config: Document) -> str:
    with open(os.path.join(folder, "accelerate.yaml"), "w") as copy:
        yaml.safe_dump(config.settings, copy, sort_keys=False)
    return copy.name


@contextlib.contextmanager
def readable(config: Document) -> Iterator[str]:
    """Give a path from which Accelerate can read these settings."""
    if not config.needs_copy:
        yield config.path
        return
    with tempfile.TemporaryDirectory(prefix="launch-safe-") as folder:
        copy = copy_to(folder, config)
        try:
            yield copy
        except ValueError as error:
            raise ValueError(str(error).replace(copy, config.path)) from error


def rank_settings(config: Document, loaded: object, flags: DistributedFlags) -> DistributedFlags:
    """Take the rank settings from `loaded`, which is Accelerate's reading of the file."""
    values: dict[str, Any] = {}
    for name in (field.name for field in fields(DistributedFlags)):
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
    return DistributedFlags(**values)


def misread_settings(config: Document) -> list[str]:
    """Return a warning for each setting that Accelerate takes for something else."""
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


def prepare_deepspeed_config(given: str, folder: str | None = None) -> tuple[str, list[str]]:
    """Return what the ranks get in place of the path, and warnings. A copy may go to `folder`."""
    if not os.path.isfile(given):
        is_missing = given.endswith(".json") and not os.path.exists(given)
        missing = f"there is no DeepSpeed config {absolute(given)}. Check its path."
        return given, [missing] if is_missing else []  # It may also be the config itself.
    try:
        config = read_document(given, "the DeepSpeed config", is_json=True)
    except Malformed as error:
        return given, [f"{error} A rank that reads it will fail."]
    if config.needs_copy and folder:
        given = os.path.join(folder, "deepspeed.json")
        with open(given, "w") as copy:
            json.dump(config.settings, copy)
    elif config.needs_copy:  # Accelerate takes base64 for a path, so no file has to reach a rank.
        inline = base64.urlsafe_b64encode(json.dumps(config.settings).encode()).decode()
        if len(inline) > MAX_BYTES:  # Linux allows a variable little more.
            return given, [f"ranks cannot read {given}. Save it as plain JSON in UTF-8."]
        given = inline
    return given, _quoted_values(config)[:8]


def _quoted_values(config: Document) -> list[str]:
    """Warn of `"stage": "3"`, which is no ZeRO-3 to Accelerate, and of `"false"`, which is true."""
    return [
        f'{config.path}, line {number}: "{name}" is the text "{value}", which Accelerate and '
        f"DeepSpeed may misread. Write {value.lower()} without quotes."
        for number, line in enumerate(config.text.split("\n"), 1)
        for name, value in _QUOTED.findall(line)
        if not name.endswith(_TEXT_SETTINGS)
    ]
