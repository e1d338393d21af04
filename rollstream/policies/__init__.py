"""Policies and parts for building them."""

from rollstream.policies.exploration import EGreedyModule, OrnsteinUhlenbeckProcessModule
from rollstream.policies.normalization import ObservationNorm
from rollstream.policies.uniform import RandomPolicy

__all__ = ["EGreedyModule", "ObservationNorm", "OrnsteinUhlenbeckProcessModule", "RandomPolicy"]
