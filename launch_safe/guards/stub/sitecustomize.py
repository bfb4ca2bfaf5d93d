"""Installs launch-safe's import hook, then runs the `sitecustomize` that this file hides.

Every Python process of a job runs this, whatever its version and whatever it has installed.
"""

import os
import sys


def _install(stub_folder: str) -> None:
    if "launch_safe" not in sys.modules:
        # Import the copy that this file belongs to, without adding its neighbours to the path.
        sys.path.insert(0, os.path.dirname(os.path.dirname(os.path.dirname(stub_folder))))
        try:
            __import__("launch_safe")
        finally:
            del sys.path[0]
    from launch_safe.guards import import_hook

    import_hook.install()


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    this = sys.modules.pop(__name__)
    try:
        if sys.version_info >= (3, 9):
            _install(here)
    finally:
        try:
            __import__(__name__)
        except ImportError as error:
            if error.name != __name__:
                raise
        finally:
            sys.modules.setdefault(__name__, this)
            if "_LAUNCH_SAFE_PRELOAD" in os.environ:
                from launch_safe.runtime import preload

                preload.serve()


_start()
