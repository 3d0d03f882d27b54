"""What a report shows beyond a ranking's own estimates: other estimators, weight decay and bounds on variance."""

import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

from sb3_ope.common.errors import EvaluationWarning, InputError, NotApplicableError
from sb3_ope.data.time_limit import infer_time_limit
from sb3_ope.estimators import ReturnDistribution
from sb3_ope.estimators.weights import compute_log_weight_totals
from sb3_ope.evaluation.efficiency import has_memory
from sb3_ope.evaluation.importance_weights import WeightedEpisodes
from sb3_ope.evaluation.ranking import BaseRanking, RankingInputs
from sb3_ope.models.fitting import is_tabular
from sb3_ope.models.protocols import Prediction
from sb3_ope.results.estimate import Estimate
from sb3_ope.theory import Efficiency, TabularMDP, efficiency

_LEADER_COUNT = 3  # each costs a pass over the dataset
_MAX_TABLE_CELLS = 50_000_000  # horizon x states x actions; a backward pass over as many takes a few seconds
_NO_INPUTS_MESSAGE = "This ranking does not hold its dataset. For this part, use the one that compare returned."


class PolicySummary(NamedTuple):
    """A policy that the report examines in detail.

    :param estimates: ``estimate`` first, then those of the other estimators.
    :param decay: the effective sample size before the first step and after each one; or why there are no weights.
    """

    estimate: Estimate
    estimates: list[Estimate]
    decay: np.ndarray | str

    @property
    def other_reliable_estimates(self) -> list[Estimate]:
        return [other for other in self.estimates[1:] if other.reliable]

    @property
    def conflicting_estimates(self) -> list[Estimate]:
        return [other for other in self.other_reliable_estimates if not other.overlaps(self.estimate)]


@dataclass(frozen=True, eq=False)
class ReportData:
    """
    :param leaders: the highest reliable policies, best first; then others, if those are too few.
    :param efficiency: for the best policy; or why there is none.
    :param logged: the returns of the logged episodes.
    """

    ranking: BaseRanking
    leaders: list[PolicySummary]
    efficiency: Efficiency | str
    logged: ReturnDistribution | None = None

    @property
    def model_estimates(self) -> list[Estimate]:
        """For each policy that a model evaluated, the first estimate that carries the model's diagnostics."""
        estimates = [*self.ranking, *(estimate for leader in self.leaders for estimate in leader.estimates)]
        by_policy = _index_by_policy(estimate for estimate in estimates if estimate.diagnostics.model)
        return [by_policy[name] for name in _index_by_policy(self.ranking) if name in by_policy]

    @property
    def trajectories(self) -> dict[str, Sequence[np.ndarray]]:
        """The step rewards of a few simulated episodes of the leading policy, and of as many logged episodes."""
        estimate, inputs = self.leaders[0].estimate, self.ranking.inputs
        prediction = estimate.diagnostics.model
        if inputs is None or not estimate.reliable or not isinstance(prediction, Prediction):
            return {}
        data, simulated = inputs.data, prediction.reward_trajectories
        whole = np.flatnonzero(data.is_whole)
        if not simulated or not len(whole):
            return {}
        sample = data.take(
            np.unique(whole[np.linspace(0, len(whole) - 1, len(simulated)).astype(int)]), estimate.horizon
        )
        return {"simulated": simulated, "logged": np.split(sample.get_signal(estimate.signal), sample.first_steps[1:])}


def compile_dossier(ranking: BaseRanking) -> ReportData:
    ordered = sorted(ranking, key=lambda row: (not row.reliable, -row.value if row.reliable else np.isnan(row.value)))
    estimates = list(_index_by_policy(filter(None, [ranking.best, *ordered])).values())[:_LEADER_COUNT]
    inputs, first = ranking.inputs, ranking[0]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", EvaluationWarning)  # the results keep them
        leaders = [_summarize_policy(estimate, ranking) for estimate in estimates]
        if inputs is None:
            return ReportData(ranking, leaders, _NO_INPUTS_MESSAGE)
        returns = inputs.data.returns(first.gamma, first.horizon, first.signal)
        logged = ReturnDistribution(returns) if len(returns) else None
        return ReportData(ranking, leaders, _compute_efficiency(ranking.best, leaders, inputs), logged)


def compute_effective_sample_sizes(episodes: WeightedEpisodes) -> np.ndarray:
    """[longest + 1]: n, then (sum w_t)^2 / sum w_t^2 after each step. A finished episode keeps its last weight."""
    lengths = episodes.data.lengths
    totals, squares = (compute_log_weight_totals(power * episodes.log_ratios, lengths) for power in (1, 2))
    has_weight, sizes = totals > -np.inf, np.zeros(len(totals))
    sizes[has_weight] = np.exp(2 * totals[has_weight] - squares[has_weight])
    return np.append(len(episodes.indices), sizes)


def _index_by_policy(estimates: Iterable[Estimate]) -> dict[str, Estimate]:
    """The first estimate of each policy."""
    by_policy: dict[str, Estimate] = {}
    for estimate in estimates:
        by_policy.setdefault(estimate.policy, estimate)
    return by_policy


def _summarize_policy(estimate: Estimate, ranking: BaseRanking) -> PolicySummary:
    """Reuses the ranking's simulation, and adds only estimators that need no further network."""
    others = [
        other for other in ranking if other.policy == estimate.policy and other.diagnostics is not estimate.diagnostics
    ]
    estimates, inputs = [estimate, *others], ranking.inputs
    if inputs is None:
        return PolicySummary(estimate, estimates, _NO_INPUTS_MESSAGE)
    predictions = (item.diagnostics.model for item in estimates if item.diagnostics.converged is None)
    prediction = next((item for item in predictions if isinstance(item, Prediction)), None)
    evaluation = replace(inputs.evaluations[estimate.policy], known_prediction=prediction)
    present = {item.estimator for item in estimates}
    # On a table the model estimators coincide, so their agreement would mean nothing.
    tabular = is_tabular(inputs.data)
    names = ["marginal_dr", "model"] if not tabular else [] if present & {"model", "fqe"} else ["marginal_dr"]
    decay: np.ndarray | str
    try:
        episodes = evaluation.weighted_episodes
    except NotApplicableError as error:
        decay = str(error)
    else:
        decay = compute_effective_sample_sizes(episodes)
        names += ["step_is", "wis", "dr", "wdr"] if tabular and not episodes.problem else ["step_is", "wis"]
    estimates += inputs.evaluator.estimate_values([evaluation], [name for name in names if name not in present])
    return PolicySummary(estimate, estimates, decay)


def _compute_efficiency(best: Estimate | None, leaders: list[PolicySummary], inputs: RankingInputs) -> Efficiency | str:
    states, actions = inputs.data.observation_space, inputs.data.action_space
    if not isinstance(states, spaces.Discrete) or not isinstance(actions, spaces.Discrete):
        return "The lower bounds apply only to tasks with discrete observations and actions."
    if best is None:
        return "The dataset supports no estimate, so there is no precision to compare with a bound."
    if any(has_memory(estimate) for leader in leaders for estimate in leader.estimates):
        return "The lower bounds assume Markov observations, but in this dataset the history predicts what follows."
    if (horizon := best.horizon or infer_time_limit(inputs.data)) is None:
        return "The lower bounds need a time limit. Pass horizon= (--horizon on the command line)."
    if horizon * int(states.n) * int(actions.n) > _MAX_TABLE_CELLS:
        return "The task is too large for the report. Run sb3-ope bound --data on the dataset."
    try:
        mdp = TabularMDP.from_dataset(inputs.data.select_signal(best.signal), horizon=horizon, gamma=best.gamma)
        policy = inputs.policies[best.policy]
        return efficiency(
            mdp, None, policy, half_width=best.width / 2 or None, confidence=best.confidence, n_resamples=0
        )
    except InputError as error:
        return str(error)
