import ast
from collections import Counter

import raypack
from tests.samples import ROOT


def nodes(paths, *kinds):
    return [node for path in paths for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, kinds)]


def test_no_two_classes_share_a_name():
    own = [path for path in ROOT.glob("raypack/**/*.py") if "compat" not in path.parts]  # those have others' names
    names = Counter(node.name for node in nodes(own, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_the_scripts_that_users_copy_use_only_public_names():
    scripts = list(ROOT.glob("jobs/*.py"))
    used = {f"raypack.{node.attr}" for node in nodes(scripts, ast.Attribute) if ast.unparse(node.value) == "raypack"}
    used |= {alias.name for node in nodes(scripts, ast.Import) for alias in node.names}
    used |= {f"{node.module}.{alias.name}" for node in nodes(scripts, ast.ImportFrom) for alias in node.names}
    own = {name.removeprefix("raypack.") for name in used if name.startswith("raypack.")}
    assert "Loader" in own and own <= set(raypack.__all__)


def test_every_module_and_class_says_what_it_is():
    found = {path: nodes([path], ast.Module, ast.ClassDef) for path in ROOT.glob("raypack/**/*.py")}
    assert [
        (path.name, getattr(node, "name", ""))
        for path, own in found.items()
        for node in own
        if not ast.get_docstring(node)
    ] == []


def test_only_upgrade_compares_a_version_with_a_number():
    paths = [path for path in ROOT.glob("raypack/**/*.py") if path.parent.name != "upgrade"]
    assert [
        ast.unparse(node)
        for node in nodes(paths, ast.Compare)
        if "format_version" in ast.unparse(node)
        and any(type(getattr(side, "value", None)) is int for side in (node.left, *node.comparators))
    ] == []
