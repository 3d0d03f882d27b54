"""Identify the logged episodes in which a given policy acted."""

import numpy as np
from gymnasium import spaces

from sb3_ope.data.dataset import Dataset
from sb3_ope.policies.custom import wrap_policy
from sb3_ope.policies.distributions import Deterministic
from sb3_ope.policies.protocol import Policy, StatefulPolicy

# Heuristic: float32 results differ by about 1e-6 between batch sizes and devices, and a log-density amplifies that.
_ACTION_TOLERANCE = 1e-5
_LOG_PROB_TOLERANCE = 1e-3
# Heuristic: exported tables round their values, often to two or three digits.
_DECLARED_TOLERANCE = 1e-2


def get_policy_fingerprint(policy: Policy) -> int:
    """A 64-bit hash of everything that determines the policy's actions, or 0 if it has none.

    That of a custom ``Policy`` or a function identifies only the object, in this process. Compare with logged
    fingerprints through :func:`find_own_episodes`, which confirms such a match.
    """
    return wrap_policy(policy).compute_fingerprint().value


def find_own_episodes(policy: Policy, data: Dataset) -> np.ndarray:
    """[M], the segments in which ``policy`` chose every action.

    One step that contradicts the fingerprint rejects all segments: keeping those on which two different policies
    happen to agree would select episodes by their outcome.
    """
    policy = wrap_policy(policy)
    fingerprint = policy.compute_fingerprint()
    is_own = (data.segments["policy_fingerprint"] == np.uint64(fingerprint.value)) & (fingerprint.value != 0)
    if policy.state_size:
        is_own &= data.segments["has_start"]
    if is_own.any() and (fingerprint.requires_replay or data.provenance.declared_policy):
        is_own &= all(
            _confirm_by_replay(policy, chunk) for _, chunk in data.take(np.flatnonzero(is_own)).iterate_chunks()
        )
    return is_own


def _confirm_by_replay(policy: StatefulPolicy, data: Dataset) -> bool:
    """Whether the policy reproduces the logged actions or, if it is stochastic, their logged log-probabilities."""
    distribution = policy.compute_logged_distribution(data, data.rows)
    is_declared = data.provenance.declared_policy
    if isinstance(distribution, Deterministic):
        actions = data.actions.reshape(data.n_steps, -1)
        scale = np.maximum(np.abs(actions).max(axis=0), np.abs(distribution.actions).max(axis=0))
        tolerance = _DECLARED_TOLERANCE if is_declared else _ACTION_TOLERANCE
        return bool((np.abs(distribution.actions - actions) <= tolerance * scale).all())
    if not distribution.has_density:
        return False
    behavior = data.behavior if data.behavior and data.behavior.source == "exact" else None
    log_probs = distribution.log_prob(data.actions, behavior and behavior.latents)
    if is_declared:
        return bool(np.isfinite(log_probs).all())
    if behavior is None:
        return not isinstance(data.action_space, spaces.Box) and bool((log_probs == 0).all())
    return np.allclose(log_probs, behavior.log_probs, rtol=0, atol=_LOG_PROB_TOLERANCE)
