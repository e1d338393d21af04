"""Policies and parts for building them."""

from rollstream.policies.uniform import RandomPolicy

__all__ = ["RandomPolicy"]
