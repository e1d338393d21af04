"""Environments: what a collector can step."""

from rollstream.envs.adapt import spaces

__all__ = ["spaces"]
