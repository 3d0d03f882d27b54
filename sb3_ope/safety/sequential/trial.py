"""The state of a sequential trial: its inputs, its episodes so far, and its verdict."""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from sb3_ope.common.errors import InputError
from sb3_ope.common.segments import Ending
from sb3_ope.data.dataset import Dataset
from sb3_ope.evaluation.config import EvaluationConfig
from sb3_ope.evaluation.evaluator import DataSource, Evaluator
from sb3_ope.policies.fingerprint import find_own_episodes
from sb3_ope.policies.protocol import StatefulPolicy
from sb3_ope.safety.config import SafetyCheckConfig
from sb3_ope.safety.criteria import build_criteria
from sb3_ope.safety.dataset_checks import check_baseline_episodes
from sb3_ope.safety.finite_sample.bounds import build_on_policy_statistic, select_baseline_sample
from sb3_ope.safety.finite_sample.sample import select_sample
from sb3_ope.safety.finite_sample.statistics import OnPolicyStatistic
from sb3_ope.safety.gate import compute_verdicts, prepare_baseline_episodes, prepare_check
from sb3_ope.safety.sequential.monitor import TrialMonitor
from sb3_ope.safety.sequential.offline_model import hold_out_start_states, predict_offline
from sb3_ope.safety.verdict import Verdict

_MAX_EPISODES_WITHOUT_SIGNAL = 20  # heuristic: a misspelled key wastes few episodes, and a sparse one usually appears


class SequentialTrial:
    """Validates every input before the first episode.

    :param time_limit: the env's, if it is known.
    """

    def __init__(
        self,
        policy: StatefulPolicy,
        config: SafetyCheckConfig,
        evaluation_config: EvaluationConfig,
        time_limit: int | None,
    ) -> None:
        horizon = evaluation_config.horizon
        if horizon is not None and time_limit is not None and horizon > time_limit:
            raise InputError(f"horizon={horizon} is above the env's time limit of {time_limit}. Omit it.")
        self.policy, self._config, self._evaluation_config = policy, config, evaluation_config
        self.horizon = time_limit if horizon is None else None if horizon == math.inf else int(horizon)
        self.criteria = build_criteria(config, evaluation_config)
        self.monitor = TrialMonitor(config, self.criteria, self._build_baseline_statistic())
        self._unseen_signals = {criterion.signal for criterion in self.criteria}
        self._notes: list[str] = []

    def fit_offline_model(self, offline_data: DataSource, start_states: np.ndarray | str | None) -> None:
        """``start_states`` is a batch of start observations from the env, ``"offline"``, or None for bets alone."""
        if self._config.has_baseline:
            raise InputError("offline_data helps only with a threshold or max_risk. Omit it with baseline_data.")
        horizon = self.horizon or self._evaluation_config.horizon
        evaluator = Evaluator(offline_data, replace(self._evaluation_config, horizon=horizon))
        evaluation = evaluator.prepare_policy(self.policy)
        if isinstance(start_states, str):
            evaluation, start_states = hold_out_start_states(evaluation)
            self._notes.append("The guarantee assumes that the episodes of offline_data start as the env's do.")
        criteria = [item for item in self.criteria if item.signal in ("reward", *evaluation.data.signals)]
        if not criteria:
            evaluation.data.get_signal(self.criteria[0].signal)
        self.monitor.predictions = predict_offline(evaluation, criteria, start_states)

    def add_dataset(self, data: Dataset) -> None:
        """Add the episodes of an earlier call."""
        if not (is_own := find_own_episodes(self.policy, data)).all():
            raise InputError(
                f"The trial cannot continue from {data.path or 'resume'}: {(~is_own).sum():,} of its episodes are not "
                "from this policy with these options. Start a new trial, with an empty path."
            )
        sample = select_sample([self.policy], data, self.horizon, self._config, is_own)
        is_complete = sample.is_complete | self._is_complete(sample.data.segments["ending"], sample.data.lengths)
        sums = [np.where(is_complete, item.compute_sums(sample.data), np.nan) for item in self.criteria]
        self.monitor.add_episodes(sums, -1 - sample.stream_ids, sample.data.start_observations)
        self._unseen_signals.clear()

    def add_episode(
        self, signals: Mapping[str, np.ndarray], ending: Ending, env_index: int, start_observation: np.ndarray
    ) -> None:
        """``signals`` has the rewards, [T], and each signal that the env has reported so far."""
        self._unseen_signals -= signals.keys()
        if self._unseen_signals and self.monitor.episode_count >= _MAX_EPISODES_WITHOUT_SIGNAL:
            raise InputError(
                f"The env's info had no number under {sorted(self._unseen_signals)} in {self.monitor.episode_count} "
                "episodes. Check the signal's name, or let the env report it in every episode."
            )
        sums = np.zeros((len(self.criteria), 1))
        for index, criterion in enumerate(self.criteria):
            values = signals.get(criterion.signal, np.empty(0))[: self.horizon]
            sums[index] = values @ criterion.gamma ** np.arange(len(values))
        if not np.isfinite(sums).all():
            raise InputError(
                f"Episode {self.monitor.episode_count} has a NaN or infinite reward or signal. Fix the env."
            )
        sums = np.where(self._is_complete(ending, len(signals["reward"])), sums, np.nan)
        self.monitor.add_episodes(list(sums), np.array([env_index]), start_observation)

    def compute_verdict(self, data: Dataset) -> Verdict:
        """``data`` has the episodes that were added. The check tests its assumptions as it does for any dataset."""
        has_timeouts = (data.segments["ending"] == Ending.TRUNCATED).any()
        horizon = self.horizon or (int(data.lengths.max()) if has_timeouts else math.inf)
        evaluator, context = prepare_check(data, self._config, replace(self._evaluation_config, horizon=horizon))
        evaluation = replace(
            evaluator.prepare_policy(self.policy),
            config=replace(evaluator.config, horizon=self._evaluation_config.horizon),
        )
        if not context.episodes.exclusions:  # otherwise the monitor has counted dependent episodes
            statistics = {criterion: self.monitor.build_statistic(criterion) for criterion in self.criteria}
            context = replace(context, trial_statistics=statistics)
        (verdict,) = compute_verdicts([evaluation], context)
        return replace(verdict, warnings=[*self._notes, *verdict.warnings])

    def _is_complete(self, endings: np.ndarray | Ending, lengths: np.ndarray | int) -> np.ndarray:
        """A truncation by the env ends the return too, unless the user asked for a horizon of their own."""
        is_ended = np.not_equal(endings, Ending.OPEN) if self._evaluation_config.horizon is None else False
        return is_ended | np.equal(endings, Ending.TERMINATED) | np.greater_equal(lengths, self.horizon or math.inf)

    def _build_baseline_statistic(self) -> OnPolicyStatistic | None:
        if self._config.baseline_data is None:
            return None
        goal = self.criteria[0]
        episodes, self.horizon = prepare_baseline_episodes(
            self._config.baseline_data, self._evaluation_config, goal, self.horizon
        )
        check_baseline_episodes(episodes, goal, self.horizon)
        self._config = replace(self._config, baseline_data=episodes.source)
        return build_on_policy_statistic(select_baseline_sample(episodes.data, self.horizon, self._config), goal)
