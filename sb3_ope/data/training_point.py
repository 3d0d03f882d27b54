"""The step of a training run at which a policy's weights were saved."""

from typing import NamedTuple


class TrainingPoint(NamedTuple):
    """When a policy's weights were saved. This separates its training episodes from the later ones."""

    run: int  # the model's `start_time`, which every learn() call resets
    step: int  # its `num_timesteps`
    resumed: bool  # that call had reset_num_timesteps=False
