"""Moved to `rollstream.envs.normalization`."""

from rollstream.envs.normalization import (
    STATISTICS,
    has_statistics,
    inside_out,
    read_statistics,
    write_statistics,
)

__all__ = ["STATISTICS", "has_statistics", "inside_out", "read_statistics", "write_statistics"]
