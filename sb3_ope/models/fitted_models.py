"""The models that have been fitted to one dataset."""

from collections.abc import Callable
from contextlib import suppress
from typing import Self

import numpy as np

from sb3_ope.common.errors import NotApplicableError
from sb3_ope.common.parallel import count_workers, map_parallel
from sb3_ope.data.dataset import Dataset
from sb3_ope.models.fitting import is_vector_space, plan_fit
from sb3_ope.models.protocols import Model


class FittedModels:
    """Fits each model on first use. The fits are kept in the dataset's cache, so a later call does not refit.

    :param custom_model: a user's own model, which replaces every fit.
    :param warm_start: the models of the same dataset when it was shorter. Fits start from their weights.
    """

    def __init__(
        self,
        data: Dataset,
        seed: int = 0,
        device: str = "auto",
        *,
        custom_model: Model | None = None,
        warm_start: "FittedModels | None" = None,
    ) -> None:
        self.data, self.seed, self.device, self.custom_model = data, seed, device, custom_model
        self._fits: dict[bytes | None, Model] = data.memoize(("fits", seed, device), dict)
        self._previous_fits: dict[bytes | None, Model] = warm_start._fits if warm_start else {}

    def with_data(self, data: Dataset) -> Self:
        return type(self)(data, self.seed, self.device, custom_model=self.custom_model)

    def get_model(self, segments: np.ndarray | None = None) -> Model:
        """The model of the whole dataset, or a faster fit to some of its segments that serves as DR's Q-hat."""
        if self.custom_model is not None:
            return self.custom_model
        if (key := _make_key(segments)) not in self._fits:
            self._fits[key] = self._plan_fit(segments)()
        return self._fits[key]

    def fit_folds(self, folds: list[np.ndarray], n_jobs: int | None) -> None:
        """Fit these sets of segments in parallel, ahead of :meth:`get_model`. A worker receives only its own set."""
        missing = [segments for segments in folds if _make_key(segments) not in self._fits]
        is_slow = self.custom_model is None and is_vector_space(self.data.observation_space)
        if is_slow and len(missing) > 1 and count_workers(n_jobs) > 1:
            models = map_parallel(_try_fit, map(self._plan_fit, missing), n_jobs)
            for segments, model in zip(missing, models, strict=True):
                if model is not None:
                    self._fits[_make_key(segments)] = model

    def _plan_fit(self, segments: np.ndarray | None) -> Callable[[], Model]:
        return plan_fit(self.data, self.seed, self.device, segments, self._previous_fits.get(_make_key(segments)))


def _make_key(segments: np.ndarray | None) -> bytes | None:
    return None if segments is None else segments.tobytes()


def _try_fit(fit: Callable[[], Model]) -> Model | None:
    with suppress(NotApplicableError):
        return fit()
    return None
