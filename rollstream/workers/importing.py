"""Imports what `module:name` or `file.py:name` names, in such a way that it reaches workers too."""

from __future__ import annotations

import contextlib
import hashlib
import importlib
import importlib.util
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import cloudpickle

from rollstream.common.text import did_you_mean


def is_reference(text: str) -> bool:
    """Whether it has the form `module:name` or `file.py:name`, unlike "cuda:0" or "a:Env-v0"."""
    module, _, name = text.rpartition(":")
    return _is_dotted(name) and (module.endswith(".py") or _is_dotted(module.replace("-", "_")))


def _is_dotted(name: str) -> bool:
    return all(part.isidentifier() for part in name.split("."))


def import_named(reference: str) -> Any:
    """Raises an `ImportError` that says which part was not found."""
    module, _, path = reference.rpartition(":")
    found: Any = import_module_or_file(module)
    for name in path.split("."):
        if not hasattr(found, name):
            raise ImportError(f"{module} has no {path!r}.{did_you_mean(name, dir(found))}")
        found = getattr(found, name)
    return found


def import_module_or_file(name: str) -> ModuleType:
    if not name.endswith(".py"):
        return _import_module(name)
    file = Path(name).expanduser().resolve()
    if file.is_file():
        return _import_file(file)
    if _is_dotted(name) and _locate(name.partition(".")[0]):
        with contextlib.suppress(ModuleNotFoundError):
            return importlib.import_module(name)  # a package may have a module called "py"
    others = (each.name for each in file.parent.glob("*.py"))
    raise ImportError(f"There is no file {file}.{did_you_mean(file.name, others)}")


def _import_module(name: str) -> ModuleType:
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if not f"{name}.".startswith(f"{error.name}."):
            raise  # the module exists, and one of its own imports failed
        package, _, missing = str(error.name).rpartition(".")
        folders = getattr(sys.modules.get(package), "__path__", ()) if package else None
        advice = did_you_mean(missing, (each.name for each in pkgutil.iter_modules(folders)))
        raise ModuleNotFoundError(f"{error}.{advice}", name=error.name) from None


def _import_file(file: Path) -> ModuleType:
    """Under its own name where that is free, so that workers import it as any other module."""
    script = sys.modules["__main__"]
    if Path(getattr(script, "__file__", None) or "").resolve() == file:
        return script  # importing it would run it again
    top = file
    while (top.parent / "__init__.py").is_file() and top.parent.name.isidentifier():
        top = top.parent
    # Last, so that a file called mujoco.py can import its neighbours and the real mujoco.
    folders = dict.fromkeys(map(os.fspath, (top.parent, file.parent)))
    sys.path.extend([each for each in folders if each not in sys.path])
    importlib.invalidate_caches()
    parts = file.relative_to(top.parent).with_suffix("").parts
    if "." not in file.stem and _locate(parts[0]) == (top if top == file else top / "__init__.py"):
        return importlib.import_module(".".join(parts).removesuffix(".__init__"))
    name = f"_rollstream_file_{hashlib.sha256(os.fsencode(file)).hexdigest()[:16]}"
    if name not in sys.modules:
        spec: Any = importlib.util.spec_from_file_location(name, file)
        module = sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
        cloudpickle.register_pickle_by_value(module)  # since no worker could import that name
    return sys.modules[name]


def _locate(name: str) -> Path | None:
    """The file that `import name` would give, or the folder of a package without one."""
    try:
        spec = importlib.util.find_spec(name)
    except ValueError:  # a module that was made by hand
        return None
    places = [] if spec is None else [spec.origin, *(spec.submodule_search_locations or ())]
    return next((Path(place).resolve() for place in places if place), None)
