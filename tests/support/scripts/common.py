import json
import os
import socket
import sys
import uuid

RANK = int(os.environ.get("RANK", 0))


def record(**more):
    """Leave what this process knows in the working folder."""
    data = {
        "host": socket.gethostname(),
        "pid": os.getpid(),
        "parent": os.getppid(),
        "env": dict(os.environ),
        "argv": sys.argv,
        "command": getattr(sys, "orig_argv", sys.argv),
        "path": sys.path,
        **more,
    }
    name = uuid.uuid4().hex
    with open(name, "w") as file:
        json.dump(data, file)
    os.rename(name, f"record-{name}.json")


def was_preloaded():
    return any(name.startswith("launch_safe.") and "preload" in name for name in sys.modules)
