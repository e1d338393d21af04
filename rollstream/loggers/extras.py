"""Imports optional dependencies."""

from __future__ import annotations

import importlib
from typing import Any


def import_extra(module: str, extra: str, user: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{user} cannot import {module} ({error}). Install rollstream's {extra!r} extra."
        ) from error
