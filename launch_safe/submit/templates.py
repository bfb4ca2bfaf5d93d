"""The job scripts and configs that ship with the package."""

from __future__ import annotations

from pathlib import Path

from launch_safe.messages import LaunchError

_PACKAGE = Path(__file__).resolve().parent.parent


def _folder() -> Path:
    """Inside the package in a wheel, and beside it in a clone."""
    inside = _PACKAGE / "templates"
    return inside if inside.is_dir() else _PACKAGE.parent / "templates"


def names() -> list[str]:
    return sorted(path.name for path in _folder().iterdir() if path.name[0].isalpha())


def read(name: str) -> str:
    """`name` may lack its ending, if that is `.sbatch` or the only one."""
    known = names()
    matches = [n for n in known if n in (name, f"{name}.sbatch")]
    matches = matches or [n for n in known if n.rpartition(".")[0] == name]
    if len(matches) != 1:
        raise LaunchError(f"there is no template {name!r}. Use one of {', '.join(known)}.")
    return (_folder() / matches[0]).read_text(encoding="utf-8")


def purpose(name: str) -> str:
    """Its first comment. JSON has none."""
    comments = (line[2:] for line in read(name).splitlines() if line.startswith("# "))
    return next(comments, "DeepSpeed's own config, for a script's --deepspeed argument.")
