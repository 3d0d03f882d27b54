"""The settings of a head's training, and which rows each ensemble member uses."""

from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import torch

from sb3_ope.models.neural.network import Ensemble

FOLD_COUNT = 4  # also the ensemble's size. Heuristic: the fewest fits whose spread gives a usable t quantile
TEST_SAMPLE_ROWS = 4096  # for each member. Heuristic: resolves the residuals' quantiles to about 1e-4
_SMALL_HIDDEN_SIZES = (32, 32, 32)  # heuristic: enough for one output, at a quarter of the dynamics head's cost


@dataclass(frozen=True)
class EnsembleFactory:
    """Creates a model's networks, and lists them in order of creation.

    :param inherited: the networks of an earlier fit. A new one copies the weights at its index if the shapes match.
    """

    inherited: tuple[Ensemble, ...] = ()
    created: list[Ensemble] = field(default_factory=list)

    def create_network(self, inputs: torch.Tensor, output_width: int, config: "TrainingConfig") -> Ensemble:
        sizes = [inputs.shape[-1], *config.hidden_sizes, output_width]
        network, index = Ensemble(sizes, config.member_count, config.rng, inputs.device), len(self.created)
        earlier = self.inherited[index].weights if index < len(self.inherited) else []
        if [weight.shape for weight in earlier] == [weight.shape for weight in network.weights]:
            network.weights = [weight.clone() for weight in earlier]
        if config.optional_width:
            network.input_scale = torch.full((config.member_count, 1, sizes[0]), 0.5, device=inputs.device)
            network.input_scale[: config.member_count // 2, :, : config.optional_width] = 0
        self.created.append(network)
        return network


@dataclass(frozen=True)
class TrainingConfig:
    """Member k is tested on fold k, stops early on the validation rows of fold k + 1, and trains on the rest.

    :param folds: [rows]
    :param is_validation: [rows]
    :param optional_width: the number of leading input columns that only the second half of the members sees.
    """

    folds: np.ndarray
    is_validation: np.ndarray
    member_count: int
    hidden_sizes: tuple[int, ...]
    max_steps: int
    rng: np.random.Generator
    factory: EnsembleFactory = field(default_factory=EnsembleFactory)
    optional_width: int = 0

    def _get_reserved_mask(self, member: int) -> np.ndarray:
        return self.is_validation & (self.folds == (member + 1) % FOLD_COUNT)

    def get_training_mask(self, member: int) -> np.ndarray:
        """All rows if none would remain, as may happen for a rare kind of step."""
        return mask if (mask := (self.folds != member) & ~self._get_reserved_mask(member)).any() else ~mask

    def get_validation_mask(self, member: int) -> np.ndarray:
        """The training rows if none is reserved, as may happen for a rare kind of step."""
        return mask if (mask := self._get_reserved_mask(member)).any() else self.get_training_mask(member)

    def get_test_mask(self, member: int) -> np.ndarray:
        """All rows if the member's fold has none, as may happen for a rare kind of step."""
        return mask if (mask := self.folds == member).any() else ~mask

    def sample_test_rows(self) -> np.ndarray:
        """Return row indices, [member_count, TEST_SAMPLE_ROWS]."""
        masks = map(self.get_test_mask, range(self.member_count))
        return np.array([self.rng.choice(np.flatnonzero(mask), TEST_SAMPLE_ROWS) for mask in masks])

    def shrink_networks(self) -> Self:
        return replace(self, hidden_sizes=_SMALL_HIDDEN_SIZES, max_steps=self.max_steps // 2)

    def select_rows(self, rows: np.ndarray) -> Self:
        return replace(self, folds=self.folds[rows], is_validation=self.is_validation[rows])
