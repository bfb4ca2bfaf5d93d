"""A drop-in for `accelerate launch`. Every rank's stub imports this file: keep it light."""

__version__ = "0.1.0"
__all__ = ["should_stop"]


def should_stop() -> bool:
    """Return whether a hand-written training loop should save and exit now.

    Call it once per step on every rank: all get the same answer. It turns true on SIGUSR1, on
    SIGTERM and, under launch-safe, shortly before the job's time limit.
    """
    from launch_safe.runtime import stop

    return stop.should_stop()
