"""Makes large imports quicker."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the garbage collector, which would search the imported objects often and in vain."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0, *thresholds[1:])
    try:
        yield
    finally:
        gc.freeze()  # With the next line, it moves them to the oldest generation unsearched.
        gc.unfreeze()
        if not gc.get_threshold()[0]:  # Else an import has chosen its own.
            gc.set_threshold(thresholds[0])
