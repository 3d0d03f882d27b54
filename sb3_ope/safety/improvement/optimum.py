"""The optimal policy of a dataset's tabular model."""

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import InputError
from sb3_ope.data.dataset import Dataset
from sb3_ope.models.protocols import Objective
from sb3_ope.models.tabular.model import TabularModel
from sb3_ope.policies.distributions import Categorical
from sb3_ope.policies.protocol import Policy
from sb3_ope.policies.tabular import TabularPolicy


def compute_tabular_optimum(data: Dataset, objective: Objective, fallback: Policy) -> TabularPolicy:
    """Greedy in Q*_0, where Q*_t = R + gamma P max_a Q*_{t+1}, among the actions that were logged in each state.

    A state with no logged action has the lowest value, and there the policy follows ``fallback``.
    """
    if not isinstance(data.observation_space, spaces.Discrete) or not isinstance(data.action_space, spaces.Discrete):
        raise InputError("The tabular optimum needs discrete spaces. Pass candidates, or a function that trains one.")
    model = TabularModel(data.select_signal(objective.signal))
    is_logged, values = model.logged_policy > 0, np.zeros(model.state_count + 2)
    for _ in range(objective.count_modeled_steps(data)):
        q = (model.reward + objective.gamma * (model.transition @ values)).reshape(is_logged.shape)
        q[~is_logged] = -np.inf
        values[:-2] = q.max(axis=1)
        values[-2] = values[:-2].min()

    fallback_distribution = fallback.action_distribution(np.arange(data.observation_space.n))
    assert isinstance(fallback_distribution, Categorical)
    # Tied actions share the probability: always taking the first may loop forever.
    is_greedy = np.isclose(q, values[:-2, None], rtol=1e-9, atol=0)[:, :-1]
    probs = fallback_distribution.probs.copy()
    probs[model.observations] = 0
    probs[model.observations, : is_greedy.shape[1]] = is_greedy / is_greedy.sum(axis=1, keepdims=True)
    return TabularPolicy(probs)
