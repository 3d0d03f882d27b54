"""Detection of logged probabilities that contradict the frequencies of the logged actions."""

import numpy as np
from gymnasium import spaces

from sb3_ope.assumptions.sequences import looks_sampled
from sb3_ope.assumptions.step_sample import StepSample
from sb3_ope.assumptions.violation import SIGNIFICANCE_LEVEL, Violation, ViolationKind

_TOLERATED_RATIO = 1.03  # heuristic: covers probabilities that were rounded to two digits, such as 0.33
_BETS = np.array([0.01, 0.04, 0.15, 0.5])  # a geometric grid; the best bet is about (mean - 1) / variance


def check_probabilities(sample: StepSample) -> Violation | None:
    """Test E[1(A = a) / b(A)] <= 1 for each frequent action a, overall and in subgroups of observations.

    The inequality holds for every behavior policy, also one that learns or sees hidden state. The product of
    1 + bet * (1(A = a) / b(A) - 1) is then a supermartingale, so it exceeds 1 / alpha with probability at most alpha
    however often a growing dataset is checked (Ville's inequality).
    """
    data = sample.data
    if data.behavior is None or data.behavior.source == "fitted" or isinstance(data.action_space, spaces.Box):
        return None
    # Steps without a probability count as 0. Omitting them would select by outcome if an outcome removed the value.
    is_known = ~np.isnan(data.behavior.log_probs[sample.steps])
    sample = sample.select(sample.is_uniform & (is_known.cumsum() > 0))
    if not len(sample.steps):
        return None
    log_probs = np.nan_to_num(data.behavior.log_probs[sample.steps].astype(np.float64), nan=np.inf)
    probabilities = np.exp(np.maximum(log_probs, -50))
    # At most one action has a probability above 1 / 2, so "that action" is a valid choice of a too.
    choices = [
        sample.actions > 0 if sample.actions.size else np.ones(len(probabilities), bool),
        probabilities > 0.5 + 1e-6,
    ]
    choices = np.column_stack(choices)
    observations = sample.observations[:, :8]
    subgroups = np.column_stack([np.ones(len(probabilities)), observations > 0, observations <= 0]).astype(np.float32)
    # Envs that share an exploration coin give one independent step for each vector step.
    segments = data.segments[sample.segments]
    coupled_count = segments["env"].max() + 1 if segments["shared_coin"].any() else 1
    counts, best_evidence, best = subgroups.sum(axis=0), 0.0, (0, 0)
    for bet in _BETS:
        gains = np.log1p(bet / (1 - bet) / _TOLERATED_RATIO / probabilities).astype(np.float32)
        log_wealth = (choices * gains[:, None]).T @ subgroups + counts * np.log1p(-bet)
        if log_wealth.max() > best_evidence:
            best_evidence, best = log_wealth.max(), np.unravel_index(log_wealth.argmax(), log_wealth.shape)
    if best_evidence / coupled_count < np.log(len(_BETS) * choices.shape[1] * subgroups.shape[1] / SIGNIFICANCE_LEVEL):
        return None
    if not looks_sampled(data, sample.segments):
        return None  # a hand-written pattern; the estimators still check its mean importance weight
    is_chosen = choices[:, best[0]] & (subgroups[:, best[1]] > 0)
    is_single = best[0] < choices.shape[1] - 1
    action = f"action {data.actions[sample.steps[is_chosen.argmax()]]}" if is_single else "the most probable action"
    scope = "for some observations, " if best[1] else ""
    return Violation(
        ViolationKind.WRONG_PROBABILITIES,
        f"The behavior probabilities contradict the logged actions: {scope}{action} was taken "
        f"{(1 / probabilities[is_chosen]).sum() / counts[best[1]]:.3g} times as often as they allow, so the "
        "importance weights are wrong. Log the probability with which each action was really chosen, including "
        "exploration and overrides, and do not filter the rows by action or outcome.",
        invalidates_models=False,
    )
