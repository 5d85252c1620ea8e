"""D4RL's normalised scores."""

import re

# The returns of a random and of an expert policy (Fu et al., 2020).
REFERENCE_RETURNS = {
    "Hopper": (-20.272305, 3234.3),
    "Walker2d": (1.629008, 4592.3),
    "HalfCheetah": (-280.178953, 12135.0),
    "Ant": (-325.6, 3879.7),
}


def normalized_score(env_id: str, value: float) -> float | None:
    """100 (return - random) / (expert - random), or None for an environment that D4RL does not score."""
    reference = REFERENCE_RETURNS.get(re.sub(r"-v\d+$", "", env_id))
    if reference is None:
        return None
    random, expert = reference
    return 100 * (value - random) / (expert - random)
