import gc
import json
import weakref
from dataclasses import replace

import numpy as np
import pytest

import sb3_ope as ope
from sb3_ope.models import fitting
from tests.problems import make_bandit_episodes

POLICIES = {"[bold]first $x^": ope.TabularPolicy([[0.9, 0.1]]), "[/second]": ope.TabularPolicy([[0.2, 0.8]])}


def test_a_ranking_prints_plots_and_converts():
    ranking = ope.compare(POLICIES, ope.from_episodes(make_bandit_episodes() * 100))
    assert ranking.best.policy == "[bold]first $x^"
    assert all(name in str(ranking) for name in POLICIES)
    assert ranking.to_frame()["value"].tolist() == pytest.approx([0.9, 0.2])
    ax = ranking.plot()
    ax.figure.canvas.draw()
    assert [label.get_text() for label in ax.get_xticklabels()] == list(POLICIES)


def test_an_unsupported_policy_is_never_the_best():
    policies = {"known": ope.TabularPolicy([[0.5, 0.5, 0]]), "unknown": ope.TabularPolicy([[0.6, 0, 0.4]])}
    with pytest.warns(ope.EvaluationWarning, match="cannot support 1 of 2"):
        ranking = ope.compare(policies, ope.from_episodes(make_bandit_episodes() * 100), return_range=(0, 1))
    assert ranking[1].value > ranking[0].value
    assert ranking.best.policy == "known"


def test_the_best_is_not_the_highest_of_several_estimators():
    row = ope.evaluate(POLICIES["[/second]"], ope.from_episodes(make_bandit_episodes() * 100))
    values = [("steady", 0.6), ("steady", 0.6), ("lucky", 0.5), ("lucky", 0.7)]
    ranking = ope.Ranking([replace(row, policy=name, value=x, low=x - 0.04, high=x + 0.04) for name, x in values])
    assert (ranking.best.policy, ranking.rivals) == ("steady", [])


def test_json_has_null_for_an_unbounded_end():
    estimate = ope.evaluate(POLICIES["[/second]"], ope.from_episodes(make_bandit_episodes()), "step_is")
    plain = json.loads(json.dumps(estimate.to_dict(), allow_nan=False))
    assert (plain["value"], plain["low"], plain["high"]) == (pytest.approx(0.2), None, None)


def test_a_fit_is_reused_and_freed_with_its_dataset(monkeypatch):
    fits, fit = [], fitting.TabularModel
    monkeypatch.setattr(fitting, "TabularModel", lambda data: fits.append(1) or fit(data))
    data = ope.from_episodes(make_bandit_episodes(probs=None) * 10)
    ope.compare(POLICIES, data)
    ope.evaluate(ope.TabularPolicy(np.eye(2)), data, gamma=0.5)
    assert len(fits) == 1
    reference = weakref.ref(data)
    del data
    gc.collect()
    assert reference() is None
