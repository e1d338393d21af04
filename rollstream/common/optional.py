"""Recognises objects of optional packages without importing the packages."""

from __future__ import annotations


def is_instance_of(value: object, package: str, *class_names: str) -> bool:
    """Like `isinstance`, for classes that are given by their names and top-level package."""
    return any(
        kind.__name__ in class_names and kind.__module__.partition(".")[0] == package
        for kind in type(value).__mro__
    )


def is_torchrl(value: object, *class_names: str) -> bool:
    return is_instance_of(value, "torchrl", *class_names)
