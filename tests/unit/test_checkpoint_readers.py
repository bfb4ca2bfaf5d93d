"""Which of upstream's callbacks keep a save in the foreground."""

import pytest
import transformers
from transformers.integrations import integration_utils as trackers

from launch_safe.guards.trainer.background import _reads_on_save


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # Its `__del__`.
@pytest.mark.parametrize(
    ("name", "attribute", "off", "on"),
    [
        ("WandbCallback", "_log_model", *map(trackers.WandbLogModel, ("end", "checkpoint"))),
        ("MLflowCallback", "_log_artifacts", False, True),
        ("NeptuneCallback", "_log_checkpoints", None, "last"),
        ("ClearMLCallback", "_log_model", False, True),
        ("FlyteCallback", "sync_checkpoints", False, True),
        ("DVCLiveCallback", "_log_model", True, "all"),
    ],
)
def test_a_tracker_counts_only_while_it_uploads_checkpoints(name, attribute, off, on):
    tracker = object.__new__(getattr(trackers, name))  # Its own library is not installed.
    assert _reads_on_save(tracker)  # as if it had changed inside
    for value in (off, on):
        vars(tracker).update({"_initialized": True, attribute: value})
        assert _reads_on_save(tracker) == (value is on)


def test_a_callback_without_on_save_does_not_count():
    kinds = (transformers.EarlyStoppingCallback, trackers.TensorBoardCallback)
    assert not any(_reads_on_save(object.__new__(kind)) for kind in kinds)
