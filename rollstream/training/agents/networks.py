"""The names under which the first release pickled its policies."""
# ruff: noqa: F401

from rollstream.training.agents.encoders import Features
from rollstream.training.agents.ppo_networks import Categorical as _Choices
from rollstream.training.agents.ppo_networks import Gaussian as _Gaussian
from rollstream.training.agents.ppo_networks import PPOPolicy
from rollstream.training.agents.sac_networks import SACPolicy
