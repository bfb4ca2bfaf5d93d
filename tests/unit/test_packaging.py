"""What the package holds and needs."""

import ast
from importlib import metadata

from harness import ROOT


def test_installing_upgrades_nothing_beside_transformers_4_36(wheel, old_stack):
    from packaging.requirements import Requirement

    path = [str(next(old_stack.parent.glob("lib/*/site-packages")))]
    versions = {found.name.lower(): found.version for found in metadata.distributions(path=path)}
    assert (versions["transformers"], versions["accelerate"]) == ("4.36.2", "0.25.0")
    (ours,) = metadata.distributions(path=[str(wheel)])
    for needed in map(Requirement, ours.requires):
        if not needed.marker and needed.name in versions:
            assert versions[needed.name] in needed.specifier


def test_the_source_is_python_3_9():
    """ruff checks the syntax. Python 3.9 also fails on an `int | None` that it has to evaluate."""
    for path in (ROOT / "launch_safe").rglob("*.py"):
        text = path.read_text()
        tree = ast.parse(text, path, feature_version=(3, 9))
        if "from __future__ import annotations" in text:
            for node in list(ast.walk(tree)):
                vars(node).update(annotation=None, returns=None)
        for node in ast.walk(tree):
            if isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitOr):
                sides = {ast.unparse(side).partition("[")[0] for side in (node.left, node.right)}
                types = {"None", "int", "float", "str", "bytes", "list", "dict", "tuple", "Path"}
                assert not sides & types, f"{path}, line {node.lineno}"
            if isinstance(node, ast.Call):
                call = {f"{ast.unparse(node.func)}({word.arg})" for word in node.keywords}
                newer = {"zip(strict)", "dataclass(slots)", "dataclass(kw_only)", "field(kw_only)"}
                assert not call & newer, f"{path}, line {node.lineno}"
