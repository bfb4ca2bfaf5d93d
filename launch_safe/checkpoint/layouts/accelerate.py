"""The checkpoints of `Accelerator.save_state`. Its model and optimizer have Trainer's names."""

from collections.abc import Collection

from launch_safe.checkpoint.layouts.base import Layout, Role

STATE_FILE = "random_states_0.pkl"  # Rank 0 writes it after the model and the optimizer.


class AccelerateLayout(Layout):
    kind, prefix = "state", "checkpoint_"
    files = {
        r"random_states_(?P<rank>[0-9]+)\.pkl": Role.RNG | Role.OPTIONAL | Role.TRAINING_STATE,
        r"(scheduler|sampler|scaler|dl_state_dict)[_0-9]*\.(pt|bin)": Role.OTHER,
        r"custom_checkpoint_[0-9]+\.pkl": Role.OTHER,
    }

    def recognizes(self, names: Collection[str]) -> bool:
        return any(name.startswith("random_states_") for name in names)

    def missing(self, names: Collection[str]) -> list[str]:
        return [] if STATE_FILE in names else [STATE_FILE if names else "every file"]
