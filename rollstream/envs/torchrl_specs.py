"""Moved to `rollstream.common.optional`."""

from rollstream.common.optional import is_torchrl as is_a

__all__ = ["is_a"]
