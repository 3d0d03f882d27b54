"""Keys of ``info`` as ``Dataset.signals``, through each recorder."""

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.env_util import make_vec_env

import sb3_ope as ope
from sb3_ope.callbacks import RecordCallback, RecordEpisodes, collect
from sb3_ope.callbacks.recording import step_buffer
from sb3_ope.common.errors import EvaluationWarning, InputError
from tests.callbacks.envs import RECORDERS, RandomWalkEnv, record_with


class InfoEnv(gym.Wrapper):
    """``make_info(episode, step)`` gives each step's info. Both count from 0, and each episode has 6 steps."""

    def __init__(self, make_info):
        super().__init__(RandomWalkEnv(end_probability=0))
        self.make_info = make_info

    def step(self, action):
        *result, _ = self.env.step(action)
        return *result, self.make_info(len(self.env.episodes) - 1, self.env.t - 1)


@pytest.fixture(autouse=True)
def flush_every_four_steps(monkeypatch):
    monkeypatch.setattr(step_buffer, "_MAX_STEPS", 4)


@pytest.mark.filterwarnings("error::sb3_ope.common.errors.EvaluationWarning")
@pytest.mark.parametrize("recorder", RECORDERS)
def test_cost_is_stored_at_each_step_and_success_at_the_last(tmp_path, recorder):
    env = InfoEnv(lambda episode, step: {"cost": np.float32([step]), "is_success": episode != 1, "energy": 1})
    data = record_with(recorder, env, 3, tmp_path)
    assert data.signals.keys() == {"cost", "is_success"} and data.notes == ()
    assert data.signals["cost"].tolist() == [0, 1, 2, 3, 4, 5] * 3
    assert np.flatnonzero(data.signals["is_success"]).tolist() == [5, 17]


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_key_that_first_appears_after_a_flush_is_zero_elsewhere(tmp_path, recorder):
    env = InfoEnv(lambda episode, step: {"energy": 2.5} if (episode, step) == (1, 3) else {"energy": None})
    data = record_with(recorder, env, 4, tmp_path, info_keywords="energy")
    assert data.signals["energy"].tolist() == [0] * 9 + [2.5] + [0] * 14 and data.notes == ()


def test_each_parallel_env_has_its_own_values(tmp_path):
    costs = iter([{}, {"cost": 3}])
    env = make_vec_env(lambda: InfoEnv(lambda *_, info=next(costs): dict(info)), 2)  # noqa: B008
    data = record_with("callback", env, 4, tmp_path)
    assert data.returns(signal="cost").tolist() == (18 * data.segments["env"]).tolist() == [0, 18, 0, 18]


@pytest.mark.parametrize("recorder", RECORDERS)
def test_a_missing_keyword_is_reported_only_if_the_user_passed_it(tmp_path, recorder):
    data = record_with(recorder, InfoEnv(lambda *_: {}), 2, tmp_path / "default")
    assert (data.signals, data.notes) == ({}, ())
    with pytest.warns(EvaluationWarning, match="info_keywords contains 'cost'"):
        data = record_with(recorder, InfoEnv(lambda *_: {}), 2, tmp_path / "named", info_keywords=["cost"])
    assert data.signals == {} and "never had that key" in data.notes[0]


@pytest.mark.parametrize("value", [{"fuel": 1}, [1, 2], "high", np.nan], ids=str)
def test_a_value_that_is_not_one_number_removes_the_signal_but_no_step(tmp_path, value):
    env = InfoEnv(lambda episode, step: {"cost": value if episode == 2 else 1.0, "is_success": True})
    data = record_with("wrapper", env, 4, tmp_path)
    assert (data.n_steps, list(data.signals)) == (24, ["is_success"]) and "'cost' is not stored" in data.notes[0]


@pytest.mark.parametrize("info_keywords", [None, ["reward"], [3]], ids=str)
def test_invalid_keywords_are_rejected(tmp_path, info_keywords):
    policy = ope.TabularPolicy(np.full((16, 4), 0.25))
    for create in (
        lambda: RecordCallback(tmp_path, info_keywords=info_keywords),
        lambda: RecordEpisodes(RandomWalkEnv(), tmp_path, info_keywords=info_keywords),
        lambda: collect(policy, gym.make("FrozenLake-v1"), info_keywords=info_keywords),
    ):
        with pytest.raises(InputError, match="info_keywords is"):
            create()
