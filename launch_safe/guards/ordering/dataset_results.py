"""Warns when a rank in `main_process_first` cannot use what an earlier one cached with datasets.

datasets names the result of `map`, `filter` and the like by a hash of the function and its
arguments. If they cannot be pickled, or pickle differently in each process, every rank gets another
name and does the work again. The ranks are not given one name, since the function may really
differ between them.
"""

from __future__ import annotations

from collections import Counter
from typing import Any

from launch_safe.guards import rank
from launch_safe.guards.ordering import blocks
from launch_safe.guards.patching import Wrapper, wraps

_calls: Counter[str] = Counter()  # by the fingerprint of the dataset that they start from


def report_misses(module: Any) -> None:
    @wraps(module.Dataset, "_get_cache_file_path")
    def _path(original: Wrapper, dataset: Any, fingerprint: str) -> Any:
        job = rank.member() if blocks.in_body() else None
        if job and dataset.cache_files and module.is_caching_enabled():
            results = job.rounds.under(f"results of dataset/{dataset._fingerprint}")
            is_new = results.propose(f"of/{fingerprint}", job.rank) == job.rank
            # The nodes' leaders may run side by side, so any of them may be first at each call.
            _calls[dataset._fingerprint] += 1
            call = f"call/{_calls[dataset._fingerprint]}"
            first, theirs = results.propose(call, [job.rank, fingerprint])
            if is_new and theirs != fingerprint:
                rank.say_once(
                    f"warning: {job.describe([job.rank])} missed the datasets cache that "
                    f"{job.describe([first])} filled in main_process_first, and does the work "
                    "again: the function given to `map` or `filter`, or an argument, has another "
                    "hash in each process. Make it picklable and the same on all ranks, or pass "
                    "`new_fingerprint`.",
                    topic="datasets cache missed",
                )
        return original(dataset, fingerprint)
