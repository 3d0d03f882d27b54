"""Small problems that several test files share."""

from typing import NamedTuple

import numpy as np

from sb3_ope import theory

STRUCTURES = ("stationary", "dag", "tree")


class Problem(NamedTuple):
    mdp: theory.TabularMDP
    behavior: np.ndarray
    target: np.ndarray


def create_random_arrays(rng, n_states, n_actions):
    """Keyword arguments for a TabularMDP with some impossible transitions."""
    shape = (n_states, n_actions, n_states)
    transition = rng.random(shape) * (rng.random(shape) < 0.7)
    transition[np.arange(n_states), :, rng.integers(n_states, size=n_states)] += 0.1
    return {
        "transition": transition / transition.sum(axis=2, keepdims=True),
        "reward": rng.normal(size=shape),
        "reward_var": rng.random(shape),
        "start": rng.dirichlet(np.ones(n_states)),
    }


def create_random_problem(seed, n_states=3, n_actions=2, horizon=4, gamma=0.9, by_step=False, has_terminal=False):
    rng = np.random.default_rng(seed)
    arrays = create_random_arrays(rng, n_states + has_terminal, n_actions)
    if has_terminal:
        arrays["start"] = np.append(rng.dirichlet(np.ones(n_states)), 0)
    mdp = theory.TabularMDP(**arrays, horizon=horizon, gamma=gamma, terminal=[n_states] if has_terminal else None)
    size = (horizon, mdp.n_states) if by_step else mdp.n_states
    return Problem(mdp, *(rng.dirichlet(np.full(n_actions, 4.0), size) for _ in range(2)))


def create_bandit(horizon, *, reward=(1.0, 0.0), reward_var=None, gamma=1.0):
    """A bandit, played ``horizon`` times."""
    return theory.TabularMDP(np.ones((1, 2, 1)), [reward], [1], horizon, gamma, reward_var)


def compute_bounds(mdp, behavior, target):
    return [theory.cramer_rao_bound(mdp, behavior, target, structure) for structure in STRUCTURES]
