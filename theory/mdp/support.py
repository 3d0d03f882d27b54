"""Finds the state-action pairs that a target reaches and the data does not cover."""

import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from sb3_ope.common.errors import EvaluationWarning
from sb3_ope.theory.mdp.process import iterate_occupancies
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP


def iterate_reachable_pairs(mdp: TabularMDP, policy: np.ndarray) -> Iterator[np.ndarray]:
    """[S, A] at each step, the pairs with a positive probability. Unlike an occupancy, this cannot underflow."""
    states = (mdp.start > 0) & ~mdp.terminal
    for table in mdp.broadcast_steps(policy):
        pairs = states[:, None] & (table > 0)
        yield pairs
        states = mdp.kernel.propagate_mass(pairs.astype(np.float64)) > 0


def has_full_support(behavior: np.ndarray, targets: Sequence[np.ndarray]) -> bool:
    return not any(((target > 0) & (behavior == 0)).any() for target in targets)


def find_step_violation(mdp: TabularMDP, covered: Iterable[np.ndarray], targets: Sequence[np.ndarray]) -> str | None:
    """Describes the first pair that a target reaches at a step at which it is not ``covered``."""
    reachable = [iterate_reachable_pairs(mdp, target) for target in targets]
    for t, (available, *required) in enumerate(zip(covered, *reachable, strict=True)):
        for role, pairs in zip(("target", "baseline"), required, strict=False):
            if (missing := pairs & ~available).any():
                return f"The {role} can take {describe_first_pair(missing)} at step {t}, where there is no data"
    return None


def find_pooled_violation(mdp: TabularMDP, covered: Iterable[np.ndarray], targets: Sequence[np.ndarray]) -> str | None:
    """Describes a pair that a target reaches, and that is ``covered`` at no step."""
    available = sum(covered) > 0
    for role, target in zip(("target", "baseline"), targets, strict=False):
        if (missing := (sum(iterate_reachable_pairs(mdp, target)) > 0) & ~np.asarray(available)).any():
            return f"The {role} can take {describe_first_pair(missing)}, where there is no data at any step"
    return None


def find_weight_violation(mdp: TabularMDP, behaviors: list[np.ndarray], targets: Sequence[np.ndarray]) -> str | None:
    """Importance weights need support from each behavior policy separately."""
    for index, behavior in enumerate(behaviors):
        if not has_full_support(behavior, targets) and (
            violation := find_step_violation(mdp, mdp.broadcast_steps(behavior > 0), targets)
        ):
            return violation + f" (behavior policy {index})" * (len(behaviors) > 1)
    return None


def describe_violation(violation: str | None, subject: str) -> list[str]:
    if violation is None:
        return []
    return [f"{violation}, so {subject} infinite. Use a behavior policy that takes that action in that state."]


def compute_unobserved_mass(mdp: TabularMDP, policy: np.ndarray) -> np.ndarray:
    """[S, A], the probability that an episode of ``policy`` ends at each pair that a fitted MDP's dataset lacks."""
    if not mdp.unobserved.any():
        return np.zeros(mdp.kernel.shape)
    return sum(pairs for _, pairs in iterate_occupancies(mdp, policy)) * mdp.unobserved


def describe_unobserved_pairs(mdp: TabularMDP, policies: Sequence[np.ndarray]) -> list[str]:
    return [
        f"In {100 * mass.sum():.2g}% of its episodes the policy takes an action that the dataset lacks in that state, "
        f"most often {describe_first_pair(mass == mass.max())}. The fitted MDP ends the episode there, with no more "
        "reward or variance. Record more episodes, or use fewer states."
        for mass in (compute_unobserved_mass(mdp, policy) for policy in policies)
        if mass.any()
    ]


def describe_first_pair(mask: np.ndarray) -> str:
    state, action = np.argwhere(mask)[0]
    return f"action {action} in state {state}"


def emit_warnings(messages: Iterable[str]) -> tuple[str, ...]:
    """Warn once with each message, on behalf of the public function that calls this."""
    messages = tuple(dict.fromkeys(messages))
    for message in messages:
        warnings.warn(message, EvaluationWarning, stacklevel=3)
    return messages
