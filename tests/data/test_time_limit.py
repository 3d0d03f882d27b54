import numpy as np
import pytest

import sb3_ope as ope
from sb3_ope.data.time_limit import infer_time_limit


@pytest.mark.parametrize(("env_has_limit", "expected"), [(True, 15), (False, None)])
def test_an_unfinished_episode_of_the_maximum_length_disproves_a_time_limit(env_has_limit, expected):
    """Each step terminates with probability 0.1. After 15 steps, either the env terminates or the loop resets it."""
    episodes = []
    for length in np.random.default_rng(0).geometric(0.1, 1000):
        zeros = np.zeros(min(length, 15), int)
        flags = {"terminated": env_has_limit or length <= 15, "truncated": False}
        episodes.append({"observations": np.append(zeros, 0), "actions": zeros, "rewards": zeros, **flags})
    assert infer_time_limit(ope.from_episodes(episodes)) == expected
