"""The manual's commands run on the test cluster."""

import re

import pytest
from manual import PAGES

# What the manual asks of a real cluster, and what the test cluster has.
SMALLER = {"-N4": "-N2", "--gpus-per-node 8": "--gpus-per-node 1", "-c 32": "-c 1"}
# Other tests run these: test_install.py, test_doctor.py, and CI itself.
ELSEWHERE = re.compile(r"pip install|apptainer|--drill|^make |^sudo ")


def commands(page):
    """The page's batch scripts, each whole, and its other shell lines."""
    for block in re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text()):
        for large, small in SMALLER.items():
            block = block.replace(large, small)
        block = block.replace("\\\n", "")
        if "#SBATCH" in block:
            yield block if block.startswith("#!") else f"#!/bin/bash\n{block}"
        else:
            yield from (line for line in block.splitlines() if not ELSEWHERE.search(line))


def launches(page):
    return sum("train.py" in command and "--dry" not in command for command in commands(page))


def test_the_commands_are_found():
    assert sum(map(launches, PAGES)) > 5


@pytest.mark.parametrize("page", [p for p in PAGES if any(commands(p))], ids=lambda p: p.name)
def test_commands_run(site, page):
    site.write("train.py", "import os; open(f'ran-{os.getppid()}', 'w')")
    for number, command in enumerate(commands(page)):
        if "#SBATCH" in command:
            command = f"$S/sbatch-wait {site.write(f'{number}.sbatch', command)}"
        site.run(command)
    site.drain()
    assert len(list(site.folder.glob("ran-*"))) >= launches(page)
