"""Reads a job's log."""

import re
from dataclasses import replace


def attempts(result):
    """The log, cut after each attempt's last line."""
    return re.findall(r"(?s).*?(?:; restart \d+ of \d+|; the job has ended)\n", result.text)


def attempts_without_hosts(result):
    text = re.sub(r"(ranks? [0-9, ]*[0-9]) \([^)]*\)", r"\1", result.text)
    return attempts(replace(result, text=text))
