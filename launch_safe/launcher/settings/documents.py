"""YAML and JSON files of settings. What is wrong with one is said with its line."""

from __future__ import annotations

import contextlib
import json
import re
from dataclasses import dataclass
from typing import Any

import yaml

from launch_safe import textfile
from launch_safe.messages import LaunchError

MAX_BYTES = 100_000
_STRING = r'"(?:\\.|[^"\\\n])*"?'
_COMMENT = re.compile(rf"({_STRING})|(?://|#)[^\n]*|/\*[\s\S]*?(?:\*/|\Z)")
_LAST_COMMA = re.compile(rf"({_STRING})|,(?=\s*[]}}])")


class Malformed(LaunchError):
    """The file was read, and is not the YAML or JSON that it should be."""


@dataclass(frozen=True)
class Document:
    path: str
    text: str
    settings: dict[Any, Any]
    mended: bool  # Accelerate could not read the file as it is.

    def place(self, name: object) -> str:
        """The file, and the line that sets `name`. Of several, the last one counts."""
        key = re.compile(rf"""(?<![\w-]){re.escape(str(name))}["']?\s*:""")
        lines = enumerate(self.text.split("\n"), 1)
        found = [number for number, line in lines if key.search(line.partition("#")[0])]
        return f"{self.path}, line {found[-1]}" if found else self.path


def read(path: str, what: str, is_json: bool) -> Document:
    text = textfile.read(path, what, MAX_BYTES).decode(errors="replace")
    try:
        parsed, settings = (_json if is_json else _yaml)(text, path)
    except RecursionError:
        raise Malformed(f"{path} is nested too deeply to be {what}.") from None
    if not isinstance(settings, dict):
        raise Malformed(f"{path} holds no `name: value` settings. Check that it is {what}.")
    with open(path, encoding="utf-8", errors="surrogateescape") as file:
        return Document(path, parsed, settings, mended=parsed != file.read(MAX_BYTES))


def _json(text: str, path: str) -> tuple[str, Any]:
    """Comments and last commas are blanked out. hjson would read a mistyped `False` as text."""
    for pattern in (_COMMENT, _LAST_COMMA):
        text = pattern.sub(lambda match: match[1] or re.sub(".", " ", match[0]), text)
    try:
        return text, json.loads(text)
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at')} at column {error.colno}"
        raise _malformed(path, "JSON", text, error.lineno, cause) from None
    except ValueError as error:
        raise Malformed(f"{path} has a value that cannot be read: {error}") from None


def _yaml(text: str, path: str) -> tuple[str, Any]:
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


def _load_yaml(text: str, path: str) -> Any:
    """A few lines of aliases can stand for gigabytes, so they are measured first."""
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
