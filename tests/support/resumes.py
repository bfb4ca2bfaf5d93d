"""Runs scripts/trainings.py, and reads what its trainings leave."""

import itertools
import json

import pytest

VERSIONS = ("torch-2.1", "4.37", "4.38", "4.39", "4.57")  # that only `make matrix` has


def launch(site, command, code=0, script="trainings", timeout=240, **trainings):
    """Return the launch's result, with `.said(name)` for launch-safe's lines in one training."""
    # A process that has used FSDP or DeepSpeed cannot go back to an engine before it.
    ordered = sorted(trainings.items(), key=lambda item: item[1].get("engine", "ddp")[:3])
    site.write("trainings.json", json.dumps(dict(ordered)))
    result = site.run(f"{command} $S/{script}.py trainings.json", code, timeout=timeout)

    def said(name):
        parts = (part.partition("\n") for part in f"\n{result.text}".split("\n== ")[1:])
        lines = (line for title, _, text in parts if title == name for line in text.splitlines())
        return [line.partition("launch-safe: ")[2] for line in lines if "launch-safe: " in line]

    result.said = said
    return result


class Training:
    def __init__(self, folder, name):
        self.name = name
        paths = sorted(folder.glob(f"{name}.result-*"))
        self.results = [json.loads(path.read_text()) for path in paths]
        self._batches = [
            list(map(json.loads, path.read_text().splitlines()))
            for path in sorted(folder.glob(f"{name}.batches-*"))
        ]

    def __getitem__(self, key):
        return self.results[0][key]

    def steps(self):
        """Each rank, step and its batches, in the order of training. A step may be redone."""
        return [
            (rank, step, [batch for *_, batch in entries])
            for rank, own in enumerate(self._batches)
            for (_, step), entries in itertools.groupby(own, lambda entry: entry[:2])
        ]

    def rows_by_step(self):
        """The numbers of each step's rows, over all ranks."""
        found = {}
        for _, step, batches in self.steps():
            found.setdefault(step, []).extend(row[0] for batch in batches for row in batch)
        return {step: sorted(rows) for step, rows in sorted(found.items())}

    def figures(self, rank):
        result = self.results[rank]
        logs = {(n, k): v for n, entry in enumerate(result["logs"]) for k, v in entry.items()}
        return {**logs, **{key: result[key] for key in ("step", "train_loss", "callback")}}

    def assert_same_as(self, unbroken, figures_within=0):
        expected = {(rank, step): batches for rank, step, batches in unbroken.steps()}
        for rank, step, batches in self.steps():
            # A crash may have cut the step short.
            assert batches == expected[rank, step][: len(batches)], (
                f"{self.name}: step {step}, rank {rank}"
            )
        assert len(self.results) == len(unbroken.results) > 0
        for rank, result in enumerate(self.results):
            assert result["weights"] == unbroken.results[rank]["weights"], self.name
            wanted = pytest.approx(unbroken.figures(rank), rel=figures_within, abs=0)
            assert self.figures(rank) == wanted, self.name


def resumes_of(folder, name):
    """The trainings that `again` has made."""
    names = {path.name.partition(".")[0] for path in folder.glob(f"{name}@*.result-0")}
    return [Training(folder, each) for each in sorted(names, key=lambda n: int(n.split("@")[1]))]
