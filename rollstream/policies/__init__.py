"""Modules to build a policy from, and the code that calls, copies and updates a policy."""

from rollstream.policies.exploration import EGreedyModule, OrnsteinUhlenbeckProcessModule
from rollstream.policies.normalization import ObservationNorm
from rollstream.policies.uniform import RandomPolicy

__all__ = ["EGreedyModule", "ObservationNorm", "OrnsteinUhlenbeckProcessModule", "RandomPolicy"]
