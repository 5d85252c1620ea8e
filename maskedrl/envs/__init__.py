"""Gymnasium environments: roll-outs, scores and data collection. The simulator loads on first use."""

from maskedrl.envs.collection import collect
from maskedrl.envs.environments import Spaces, make, spaces
from maskedrl.envs.policies import BUILTIN_POLICIES, BuiltinPolicy, Source
from maskedrl.envs.rollouts import Policy, Rollouts, rollout
from maskedrl.envs.scores import normalized_score

__all__ = [
    "BUILTIN_POLICIES",
    "BuiltinPolicy",
    "Policy",
    "Rollouts",
    "Source",
    "Spaces",
    "collect",
    "make",
    "normalized_score",
    "rollout",
    "spaces",
]
