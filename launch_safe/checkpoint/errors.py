"""The one error that a save or a resume raises."""


class CheckpointError(OSError, RuntimeError):
    """Both, since upstream raises either for a full disk, and scripts catch those."""

    from_peer = False  # another rank failed, and this one only says so
