"""The stored form of an env's state."""

from rollstream.common.plain import UnsavableState, from_plain, to_plain

__all__ = ["UnsavableState", "from_plain", "to_plain"]
