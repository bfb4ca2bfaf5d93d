"""The `data` guard for axolotl: its count of tokens goes on after a resume.

axolotl 0.19 saves the count in each checkpoint, but reads it from the one that its config names.
That is none, or another one, if launch-safe has chosen the checkpoint.
"""

from typing import Any

from launch_safe.guards.patching import Call, requires, wraps
from launch_safe.guards.trainer import sessions_with


@requires("TokensPerSecondCallback.resume_from_checkpoint")
def keep_token_count(module: Any) -> None:
    @wraps(module.TokensPerSecondCallback, "on_train_begin")
    def _begin(call: Call) -> Any:
        for _, own in sessions_with(state=call["state"]):
            if own.resumed_from:
                call[0].resume_from_checkpoint = own.resumed_from
        return call()
