"""Runs `scripts/own_loop.py`, and reads what it leaves."""

import json
import os

from harness import SCRIPTS

USUAL = "$S/own_loop.py"
OWN = "own.py"  # the same with `--from`, an option that launch-safe cannot know


def add_own(site, asks=False):
    source = (SCRIPTS / "own_loop.py").read_text().replace("resume_from_checkpoint", "from")
    call = "import launch_safe; launch_safe.should_stop()" if asks else "should_stop = False"
    site.write(OWN, source.replace("# A copy asks here.", call))


def starts(site, out="out"):
    return list(map(int, (site.folder / f"{out}.starts").read_text().split()))


def weights(site, out="out"):
    return (site.folder / f"{out}.weights").read_text()


def held(site, out="out"):
    return sorted(os.listdir(site.folder / out))


def attempts(site):
    return json.loads(site.run("launch-safe report --json --state-dir state/launch-safe").text)[
        "runs"
    ][0]["attempts"]
