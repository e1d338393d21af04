"""Moved to `rollstream.envs.normalization`."""

from rollstream.envs.normalization import Statistics, carried_by, freeze, frozen, merged, normalises

__all__ = ["Statistics", "carried_by", "freeze", "frozen", "merged", "normalises"]
