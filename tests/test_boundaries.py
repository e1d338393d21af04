"""No package of ours uses the private names of another."""

import ast
from pathlib import Path

import rollstream

# Members of other libraries that one of our packages happens to use as a name too.
NOT_OURS = {("sb3.py", "_options"), ("sb3.py", "_seeds")}
NAMED_TUPLES = {"_asdict", "_fields", "_replace"}


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def private_names(source):
    """The private names that some code defines, and those that it imports from us or reads."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, (ast.FunctionDef, ast.ClassDef)):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            (defined if isinstance(node.ctx, ast.Store) else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom) and node.module.startswith("rollstream"):
            used.update(alias.name for alias in node.names)
    return set(filter(is_private, defined)), set(filter(is_private, used))


def test_no_package_uses_a_private_name_that_only_another_defines():
    root, defined, used = Path(rollstream.__file__).parent, {}, {}
    for path in root.rglob("*.py"):
        package = path.relative_to(root).parts[0]
        defines, uses = private_names(path.read_text())
        defined.setdefault(package, set()).update(defines)
        used.setdefault(package, set()).update(uses)
    ours = set().union(*defined.values()) - NAMED_TUPLES
    foreign = {(p, name) for p, names in used.items() for name in (names & ours) - defined[p]}
    assert foreign - NOT_OURS == set()
