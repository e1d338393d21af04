"""Moved to `rollstream.envs.adapt`."""

from rollstream.envs.adapt import adapt_arrays

__all__ = ["adapt_arrays"]
