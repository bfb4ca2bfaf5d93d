"""The manual's commands run, its links lead somewhere, and it lists every flag and guard."""

import re

from harness import ROOT, until

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# What the manual asks of a real cluster, and what the test cluster has.
SMALLER = {"-N4": "-N2", "--gpus-per-node 8": "--gpus-per-node 1", "-c 32": "-c 1"}
# Other tests run these: test_install.py, test_doctor.py, and CI itself.
ELSEWHERE = re.compile(r"pip install|apptainer|--drill|^make |^sudo ")


def blocks():
    for page in PAGES:
        for block in re.findall(r"(?ms)^```sh\n(.*?)^```", page.read_text()):
            for large, small in SMALLER.items():
                block = block.replace(large, small)
            yield block.replace("\\\n", "")


def test_commands_run(site):
    site.write("train.py", "import os; open(f'ran-{os.getppid()}', 'w')")
    launches = 0
    for number, block in enumerate(blocks()):
        if "#SBATCH" in block:
            site.write(
                f"{number}.sbatch", block if block.startswith("#!") else f"#!/bin/bash\n{block}"
            )
            lines = [f"$S/sbatch-wait {number}.sbatch"]
        else:
            lines = [line for line in block.splitlines() if not ELSEWHERE.search(line)]
        for line in lines:
            site.run(line)
            launches += (
                "train.py" in (block if "#SBATCH" in block else line) and "--dry" not in line
            )
    until(lambda: not site.run("squeue --noheader").text)
    assert len(list(site.folder.glob("ran-*"))) >= launches > 5
