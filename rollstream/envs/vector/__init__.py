"""Gymnasium vector envs, including ALE's."""

from rollstream.envs.vector.adapter import VectorEnvs

__all__ = ["VectorEnvs"]
