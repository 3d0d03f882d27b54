"""A small network that imitates the behavior policy. It tests action support, and acts in the backtest."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from sb3_ope.common.spaces import compute_row_keys
from sb3_ope.models.neural.encoding import FeatureEncoder
from sb3_ope.models.neural.heads import Classifier, Regressor
from sb3_ope.models.neural.training import TrainingConfig
from sb3_ope.policies.distributions import Categorical

_MIN_PROBABILITY = 0.003  # of one of four actions: below that of any usual exploration rate
_MAX_DEVIATIONS = 5.0  # a Gaussian behavior policy exceeds this with probability 6e-7
_MAX_CLASSES = 256  # heuristic: about what the network's 32 hidden units can separate
_RANGE_MARGIN = 0.1  # of a continuous action's logged range. Heuristic: the networks extrapolate about this far


class BehaviorClone:
    """p(action | state, stage). Distance cannot test support: among many dimensions some step always seems near.

    :param stages: [M], each segment's stage of training.
    """

    def __init__(self, encoder: FeatureEncoder, stages: np.ndarray, config: TrainingConfig) -> None:
        data, history = encoder.data, encoder.history
        self.encoder, self.action_encoder, self.stage_count = encoder, history.action_encoder, int(stages.max()) + 1
        config = replace(config.shrink_networks(), member_count=1)
        inputs = self._encode_inputs(encoder.states[encoder.rows], np.repeat(stages, data.lengths))
        self.head: Classifier | Regressor | None = None
        if self.action_encoder.is_discrete:
            _, firsts, labels = np.unique(compute_row_keys(data.actions), return_index=True, return_inverse=True)
            self.classes, self.class_features = data.actions[firsts], history.actions[firsts]
            if 1 < len(firsts) <= _MAX_CLASSES:
                is_rare = np.zeros(len(labels), dtype=bool)
                self.head = Classifier(inputs, encoder.to_tensor(labels).long(), len(firsts), config, is_rare=is_rare)
        else:
            logged = data.actions.reshape(data.n_steps, -1)
            margin = _RANGE_MARGIN * np.ptp(logged, axis=0) + 1e-6 * np.abs(logged).max(axis=0)
            self.low, self.high = logged.min(axis=0) - margin, logged.max(axis=0) + margin
            self.head = Regressor(inputs, encoder.to_tensor(history.actions), config, beta=0.0)

    def _encode_inputs(self, states: Tensor, stages: np.ndarray) -> Tensor:
        one_hot = self.encoder.to_tensor(stages[:, None] == np.arange(1, self.stage_count))
        return torch.cat([self.encoder.encode_states(states), one_hot], dim=1)

    def _predict_stage(self, states: Tensor, stage: int) -> np.ndarray:
        """Return class probabilities, [n, K], or the mean and the standard deviation, [2, n, A]."""
        assert self.head is not None
        outputs = self.head(self._encode_inputs(states, np.full(len(states), stage))[None])
        return (outputs[0] if isinstance(outputs, Tensor) else torch.cat(outputs)).cpu().numpy()

    def sample_actions(self, states: Tensor, stage: int, rng: np.random.Generator) -> np.ndarray:
        outputs = self._predict_stage(states, stage)
        if self.action_encoder.is_discrete:
            return self.classes[Categorical(outputs).sample(rng)]
        return self.action_encoder.decode_continuous_actions(rng.normal(*outputs))

    def flag_unlogged_actions(self, actions: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Return which actions are outside the range of the whole dataset. It is cheap enough for every step."""
        if self.action_encoder.is_discrete:
            return features.sum(axis=1) < len(self.action_encoder.levels)
        executed = self.action_encoder.clip_actions(actions)
        return ((executed < self.low) | (executed > self.high)).any(axis=1)

    def compute_unsupported_share(self, states: Tensor, actions: np.ndarray) -> float:
        """Return the fraction of these encoded actions that no stage of the behavior policy takes in these states."""
        if self.head is None:
            return 0.0
        outputs = np.array([self._predict_stage(states, stage) for stage in range(self.stage_count)])
        if not self.action_encoder.is_discrete:
            is_far = np.abs(actions - outputs[:, 0]) > _MAX_DEVIATIONS * outputs[:, 1]
            return float(is_far.any(axis=2).all(axis=0).mean())
        is_class = actions @ self.class_features.T == len(self.action_encoder.levels)
        probabilities = (outputs.mean(axis=0) * is_class).sum(axis=1)
        return float((probabilities < _MIN_PROBABILITY / max(len(self.classes) / 4, 1)).mean())
