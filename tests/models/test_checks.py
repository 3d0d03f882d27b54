"""The checks that the learned dynamics make on themselves."""

import numpy as np
import pytest
import torch

import sb3_ope as ope
from sb3_ope.evaluation.model_estimates import compute_correction_share
from sb3_ope.models.markov_test import estimate_history_error
from sb3_ope.models.neural.dynamics import estimate_mean_reversion
from sb3_ope.models.neural.residual_validation import Matches
from sb3_ope.models.protocols import Prediction

MEMBER_VALUES = np.array([9.0, 11.0, 8.0, 12.0])


def build_matches(residuals):
    """Four members with a quarter of the visits each, so that a member's correction is its residual."""
    return Matches(np.arange(4), np.full(4, 0.25), np.array(residuals, dtype=float), np.arange(4), 0.1)


def test_members_that_the_correction_takes_to_one_value_have_no_scatter():
    assert build_matches(15 - MEMBER_VALUES).compute_scatter(MEMBER_VALUES) == pytest.approx(0)


def test_scatter_is_the_standard_error_of_the_corrected_members():
    # They end at 10, 14, 10 and 14: a variance of 16 / 3, over four members.
    assert build_matches([1, 3, 2, 2]).compute_scatter(MEMBER_VALUES) == pytest.approx(np.sqrt(16 / 3 / 4))


@pytest.mark.parametrize(("scatter", "minimum", "maximum"), [(0.0, 0.95, 1.0), (20.0, 0.0, 0.1)])
def test_a_correction_that_scatters_the_members_is_hardly_applied(scatter, minimum, maximum):
    prediction = Prediction(
        value=0.0,
        starts=100,
        start_error=1.0,
        transition_error=4.0,
        correction=40.0,
        correction_scatter=scatter,
        fit_error=5.0,
    )
    assert minimum <= compute_correction_share(prediction) <= maximum


@pytest.mark.parametrize("reversion", [0.0, 0.6])
def test_a_regulating_behavior_policy_is_not_attributed_to_the_env(reversion):
    states, noise = torch.tensor(np.random.default_rng(0).normal(size=(2, 5000, 1)))
    actions = -0.3 * states + 0.2 * noise
    next_states = (1 - reversion) * states + actions
    assert float(estimate_mean_reversion(states, actions, next_states)) == pytest.approx(reversion, abs=0.01)


def test_rare_rewards_are_not_mistaken_for_hidden_state():
    alarms = 0
    for seed in range(30):
        rng = np.random.default_rng(seed)
        rewards = 100.0 * (rng.random((1000, 15)) < 0.0003) + rng.normal(0, 0.01, (1000, 15))
        data = ope.from_episodes(
            {"observations": np.zeros((16, 1)), "actions": rng.integers(2, size=15), "rewards": row} for row in rewards
        )
        alarms += estimate_history_error(data, data.rewards - data.rewards.mean(), np.zeros(data.n_steps)) > 0
    assert alarms <= 1
