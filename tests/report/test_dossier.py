from dataclasses import replace

import numpy as np
import pytest
from matplotlib.figure import Figure

import sb3_ope as ope
from sb3_ope.evaluation.dossier import compile_dossier
from sb3_ope.models import fitting
from sb3_ope.report import plots
from tests.problems import make_bandit_episodes, make_hidden_choice_dataset


def test_weight_decay_by_hand():
    episodes = [
        {"observations": [0] * (len(actions) + 1), "actions": actions, "rewards": actions, "terminated": True}
        | {"probs": [0.5] * len(actions)}
        for actions in ([0], [0, 0], [1, 0])
    ]
    data = ope.from_episodes(episodes)
    decay = compile_dossier(ope.compare(ope.TabularPolicy([[0.75, 0.25]]), data, "wis")).leaders[0].decay
    # The weights are 1.5, 1.5, 0.5 after one step, and 1.5, 2.25, 0.75 after two.
    assert decay == pytest.approx([3, 3.5**2 / 4.75, 4.5**2 / 7.875])


def test_weights_of_zero_have_an_effective_sample_size_of_zero():
    data = ope.from_episodes([{"observations": [0, 0, 0], "actions": [0, 1], "rewards": [0, 1], "probs": [0.5, 0.5]}])
    assert compile_dossier(ope.compare(ope.TabularPolicy([[1, 0]]), data, "wis")).leaders[0].decay.tolist() == [1, 1, 0]


@pytest.mark.parametrize(("episodes", "has_weights"), [(400, True), (40, False)])
def test_dr_is_fitted_only_where_the_weights_have_not_collapsed(episodes, has_weights, monkeypatch):
    data = make_hidden_choice_dataset(0.5, episodes, np.random.default_rng(0))
    ranking = ope.compare(ope.TabularPolicy([[1, 0]] * 4), data, "model")
    fits, fit = [], fitting.TabularModel
    monkeypatch.setattr(fitting, "TabularModel", lambda data: fits.append(1) or fit(data))
    (leader,) = compile_dossier(ranking).leaders
    assert [estimate.estimator for estimate in leader.estimates] == [
        "model",
        "step_is",
        "wis",
        *["dr", "wdr"] * has_weights,
    ]
    assert bool(fits) == has_weights


def test_other_estimators_and_bounds_answer_the_same_question():
    data, policy = make_hidden_choice_dataset(0.5, 400, np.random.default_rng(0)), ope.TabularPolicy([[0.7, 0.3]] * 4)
    data = replace(data, rewards=np.where(data.times == 2, 1.0 - 2 * data.actions, 0))  # Markov
    options = {"gamma": 0.5, "confidence": 0.8, "horizon": 3}
    dossier = compile_dossier(ope.compare(policy, data, "wis", **options))
    estimates = {estimate.estimator: estimate for estimate in dossier.leaders[0].estimates}
    assert estimates["step_is"].to_dict() == ope.evaluate(policy, data, "step_is", **options).to_dict() | {
        "policy": estimates["wis"].policy
    }
    assert dossier.efficiency.value == pytest.approx(estimates["marginal_dr"].value)
    assert dossier.logged.returns.max() == 0.25


def test_hidden_state_gets_no_lower_bounds():
    data, policy = make_hidden_choice_dataset(0.5, 400, np.random.default_rng(0)), ope.TabularPolicy([[0.7, 0.3]] * 4)
    ranking = ope.compare(policy, data, "model", horizon=3)
    assert ranking[0].value == pytest.approx(0.4, abs=0.05) and ranking[0].efficiency is None
    assert "assume Markov observations" in compile_dossier(ranking).efficiency


def test_an_unreliable_estimate_gets_no_mark_among_the_estimates():
    ranking = ope.compare(
        ope.TabularPolicy([[0.8, 0.2]]), ope.from_episodes(make_bandit_episodes() * 4), ["model", "step_is"]
    )
    ax = Figure().subplots()
    assert plots.plot_agreement(ranking, ax) is ax
    assert [bar.lines[0].get_ydata()[0] for bar in ax.containers] == [0]
    assert [text.get_text() for text in ax.texts] == ["not reliable"]
