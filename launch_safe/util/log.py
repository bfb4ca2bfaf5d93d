"""The debug log, which LAUNCH_SAFE_DEBUG turns on. The stub imports this: keep it light.

The logger is outside `logging`'s tree, so a script's own settings neither show nor hide its lines.
"""

from __future__ import annotations

import os

from launch_safe.protocol import variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    import logging

_FORMAT = "launch-safe: debug %(asctime)s %(who)s pid %(process)d %(threadName)s: %(message)s"


def _make_logger() -> logging.Logger:
    import logging

    logger, handler = logging.Logger("launch-safe"), logging.StreamHandler()
    handler.setFormatter(logging.Formatter(_FORMAT))
    logger.addHandler(handler)
    return logger


_is_on = os.environ.get(variables.DEBUG, "").lower() in ("1", "true", "yes", "on")
_logger = _make_logger() if _is_on else None


def debug(text: str, *values: object, exc_info: bool = False) -> None:
    """Log a line, with `%` placeholders. It must hold no argument or variable of the user's."""
    if _logger:
        role = f"rank {os.environ.get('RANK', 0)}" if variables.RUN in os.environ else "launcher"
        who = {"who": f"{os.uname().nodename} {role}"}
        _logger.debug(text, *values, exc_info=exc_info, extra=who)
