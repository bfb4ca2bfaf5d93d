"""Exit codes, and the error that carries one. docs/reference.md lists the public codes."""

EXIT_LOST = 1
EXIT_REFUSED = 2
EXIT_STOPPED = 75  # EX_TEMPFAIL: try again later
EXIT_HUNG = 124  # as `timeout` has it
EXIT_ORDERED = 143  # after `launch-safe stop`, as after scancel. A script may resubmit itself at 75

# Private. With these, launchers ask the batch supervisor for a requeue.
REQUEUE_STOPPED = 76
REQUEUE_TERMINATED = 77  # the stop was for a SIGTERM


class LaunchError(Exception):
    """The job cannot start. The text gives the cause and the fix."""

    def __init__(self, text: str, code: int = EXIT_REFUSED) -> None:
        super().__init__(text)
        self.code = code
