"""Starts the scripts that take NAME=JSON runs, and reads what those recorded and saved."""

import json
import shlex


def manifest(checkpoint):
    return json.loads((checkpoint / "launch-safe.json").read_text())


def json_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def commits(site, out):
    """The events of the commits in the folder whose path ends with `out`."""
    files = site.folder.rglob("events.jsonl")
    events = (event for path in files for event in json_lines(path) if event["event"] == "commit")
    return [event for event in events if event["path"].rpartition("/")[0].endswith(f"/{out}")]


class Runs:
    def __init__(self, site, starter, script, code=0, **runs):
        self.site = site
        site.records(clear=True)
        words = " ".join(shlex.quote(f"{name}={json.dumps(how)}") for name, how in runs.items())
        self.result = site.run(f"{starter} $S/{script}.py {words}", code)
        self._records = site.records()

    def of_ranks(self, name, key):
        return [record[name][key] for record in self._records]

    def agreed(self, name, key):
        """The one value that all ranks have."""
        first, *others = self.of_ranks(name, key)
        assert all(value == first for value in others)
        return first

    def outcome(self, name):
        return self.agreed(name, "from"), self.agreed(name, "weights")
