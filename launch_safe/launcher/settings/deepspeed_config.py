"""DeepSpeed's config file, which each rank reads as strict JSON.

A script may bring its own config and never open this one, so a fault in it is only a warning.
"""

from __future__ import annotations

import base64
import json
import os
import re

from launch_safe.launcher.settings import documents
from launch_safe.launcher.settings.documents import Document
from launch_safe.paths import absolute

VARIABLE = "ACCELERATE_DEEPSPEED_CONFIG_FILE"
_QUOTED = re.compile(r'"(\w+)"\s*:\s*"(-?[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?|true|false)"', re.I)
_TEXT_SETTINGS = ("name", "path", "dir", "file", "project", "group", "team", "key", "workspace")


def prepare(given: str, folder: str | None = None) -> tuple[str, list[str]]:
    """What the ranks get in place of the path, and the warnings. A copy may go to `folder`."""
    if not os.path.isfile(given):
        is_missing = given.endswith(".json") and not os.path.exists(given)
        missing = f"there is no DeepSpeed config {absolute(given)}. Check its path."
        return given, [missing] if is_missing else []  # It may also be the config itself.
    try:
        config = documents.read(given, "the DeepSpeed config", is_json=True)
    except documents.Malformed as error:
        return given, [f"{error} A rank that reads it will fail."]
    if config.mended and folder:
        given = os.path.join(folder, "deepspeed.json")
        with open(given, "w") as copy:
            json.dump(config.settings, copy)
    elif config.mended:  # Every Accelerate takes base64 for a path, so no file has to reach a rank.
        inline = base64.urlsafe_b64encode(json.dumps(config.settings).encode()).decode()
        if len(inline) > documents.MAX_BYTES:  # Linux allows a variable little more.
            return given, [f"ranks cannot read {given}. Save it as plain JSON in UTF-8."]
        given = inline
    return given, _quoted_values(config)[:8]


def _quoted_values(config: Document) -> list[str]:
    """Accelerate does not see ZeRO-3 in `"stage": "3"`, and DeepSpeed takes `"false"` for true."""
    return [
        f'{config.path}, line {number}: "{name}" is the text "{value}", which Accelerate and '
        f"DeepSpeed may misread. Write {value.lower()} without quotes."
        for number, line in enumerate(config.text.split("\n"), 1)
        for name, value in _QUOTED.findall(line)
        if not name.endswith(_TEXT_SETTINGS)
    ]
