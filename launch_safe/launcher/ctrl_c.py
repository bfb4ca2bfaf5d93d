"""Puts a save between a terminal's first Ctrl-C and its usual effect. Runs on the lead.

Nothing is asked, since stdin is the ranks'. After the save they get their SIGINT, so a script's
`except KeyboardInterrupt` runs as it always has.
"""

from __future__ import annotations

import contextlib
import os
import stat

from launch_safe.launcher.steering import Steering, Ticket
from launch_safe.protocol.shm import NodeState
from launch_safe.util.messages import say


def is_on_terminal() -> bool:
    """Return whether a Ctrl-C reaches this process, and its user sees the answer."""
    with contextlib.suppress(OSError):
        is_piped = stat.S_ISFIFO(os.fstat(1).st_mode)  # The Ctrl-C ends its reader, such as `tee`.
        return os.tcgetpgrp(2) == os.getpgrp() and not is_piped
    return False


class CtrlC:
    def __init__(self, steering: Steering, shared: NodeState, shares_terminal: bool) -> None:
        """`shares_terminal`: the rank gets each Ctrl-C itself, and must ask us what to do."""
        self._steering, self._shared = steering, shared
        self._ticket: Ticket | None = None
        shared.control.shares_terminal = shares_terminal and os.isatty(2)

    @property
    def was_pressed(self) -> bool:
        return bool(self._ticket)

    def begin_save(self) -> bool:
        """Answer the first SIGINT with a save, or return False."""
        self._ticket = self._steering.save_for_ctrl_c() if is_on_terminal() else None
        if self._ticket:
            self._shared.control.delays_sigint = True
            say(f"Ctrl-C: {self._ticket.reply.text}, and then ends. Ctrl-C again ends it now")
        return self.was_pressed

    def save_has_ended(self) -> bool:
        if not self._ticket:
            return False
        self._steering.follow()
        if not self._ticket.is_pending:
            reply = self._ticket.reply
            say(f"{reply.text} in {reply.path}" if reply.path else reply.text)
        return not self._ticket.is_pending
