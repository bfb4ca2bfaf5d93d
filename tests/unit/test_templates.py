"""The templates that `launch-safe template` prints."""

import json
import subprocess

from harness import BIN, ROOT

from launch_safe.submit import sbatch


def test_all_are_listed_and_printed():
    def printed(*words):
        return subprocess.check_output([BIN / "launch-safe", "template", *words], text=True)

    listed = [line.split()[0] for line in printed().splitlines()]
    assert listed == sorted(path.name for path in (ROOT / "templates").iterdir())
    assert printed("fsdp") == (ROOT / "templates" / "fsdp.sbatch").read_text()
    assert json.loads(printed("zero3"))["zero_optimization"]["stage"] == 3
    assert max(len(sbatch.read_template(name).splitlines()) for name in listed) <= 32
