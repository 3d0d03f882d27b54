import re
from dataclasses import replace
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_ope as ope
from benchmarks.gate_sequential import StartStateEnv, find_stopping_times
from sb3_ope.callbacks import collect, collect_until_verdict
from sb3_ope.evaluation.evaluator import Evaluator
from sb3_ope.safety.config import parse_options
from sb3_ope.safety.criteria import build_criteria
from sb3_ope.safety.finite_sample.statistics import OnPolicyStatistic
from sb3_ope.safety.sequential.offline_model import predict_offline
from tests.safety.envs import ConstantPolicy, DosingEnv

POLICY = ConstantPolicy(0.8)


def run_trial(env=None, policy=POLICY, **options):
    defaults = {"threshold": 0.7, "return_range": (0, 1), "seed": 0, "progress_bar": False}
    return collect_until_verdict(policy, env or DosingEnv(), **defaults | options)


@pytest.mark.parametrize("env_count", [1, 3])
@pytest.mark.parametrize(("threshold", "status"), [(0.65, "pass"), (0.95, "fail")])
def test_the_trial_stops_at_the_first_verdict(threshold, status, env_count):
    verdict, data = run_trial(DummyVecEnv([DosingEnv] * env_count), threshold=threshold)
    assert (verdict.status, verdict.evidence, verdict.episodes) == (status, "guaranteed", len(data))
    options = {"threshold": threshold, "return_range": (0, 1), "advise": False}
    assert ope.safety_check(POLICY, data, **options).lower_bound == pytest.approx(verdict.lower_bound)
    all_but_last = np.lexsort((data.segments["env"], data.segments["clock"]))[:-1]
    assert ope.safety_check(POLICY, data.take(all_but_last), **options).status == "inconclusive"


def test_the_benchmarks_stopping_time_is_the_trials():
    _, data = run_trial()
    statistic = OnPolicyStatistic(np.r_[data.returns(), np.ones(50)], np.zeros(len(data) + 50, int))
    assert find_stopping_times(statistic, 0.7) == (len(data), np.inf)


def test_no_step_is_taken_after_the_verdict_and_the_bar_shows_the_bounds(capsys):
    env = DosingEnv()
    verdict, data = run_trial(env, progress_bar=True)
    assert env.total_steps == data.n_steps
    assert f"return > 0.7: {verdict.lower_bound:.4g} to" in capsys.readouterr().err


def test_a_violated_constraint_fails_the_trial():
    verdict, _ = run_trial(threshold=0.5, constraints=[ope.Constraint("cost", maximum=0.2, value_range=(0, 1))])
    assert (verdict.status, verdict.decided_by) == ("fail", ["cost < 0.2"])


def test_a_trial_against_baseline_data_and_against_a_risk():
    baseline_data = collect(ConstantPolicy(0.5), DosingEnv(), 200, seed=0)
    verdict, _ = run_trial(threshold=None, baseline_data=baseline_data)
    assert verdict.status == "pass" and 0 < verdict.lead_lower_bound < 0.3 and "half of delta" not in repr(verdict)
    verdict, _ = run_trial(threshold=None, return_range=None, max_risk=0.4, bad_below=0.5)
    assert verdict.status == "pass" and verdict.lower_bound < 0.2 < verdict.upper_bound < 0.4


@pytest.mark.parametrize("is_trial", [True, False])
def test_the_next_step_of_an_inconclusive_verdict_runs(is_trial):
    options = {"threshold": 0.6, "return_range": (0, 1), "constraints": [ope.Constraint("is_success", minimum=0.65)]}
    verdict, data = run_trial(max_episodes=15, **options)
    verdict = verdict if is_trial else ope.safety_check(POLICY, data, **options)
    assert verdict.status == "inconclusive" and verdict.reason.endswith(verdict.next_step)
    names = {"ope": ope, "policy": POLICY, "env": DosingEnv(), "data": data}
    exec(re.sub(r"max_episodes=\d+", "max_episodes=1000, seed=0", verdict.next_step), names)
    assert (names["verdict"].status, names["verdict"].decided_by) == ("pass", ["return > 0.6", "is_success > 0.65"])
    assert names["verdict"].episodes == names["env"].total_steps // 2 + 15 * is_trial


def test_ctrl_c_returns_the_episodes_and_the_trial_continues(tmp_path):
    verdict, data = run_trial(DosingEnv(KeyboardInterrupt(), 22), path=tmp_path)
    assert (verdict.status, len(data), data.n_steps, ope.load(tmp_path).n_steps) == ("inconclusive", 10, 21, 21)
    verdict, resumed = run_trial(path=tmp_path, resume=data)
    assert verdict.status == "pass" and verdict.episodes == len(resumed) + 1 == len(ope.load(tmp_path)) + 1
    assert "1 episodes stop before" in repr(verdict)  # the interruption may have depended on its outcome
    assert len(np.unique(resumed.start_observations)) == verdict.episodes  # the same seed replays nothing
    env = DosingEnv()
    assert run_trial(env, path=tmp_path)[0].status == "pass" and env.total_steps == 0
    with pytest.raises(ope.InputError, match="not from this policy"):
        run_trial(policy=ConstantPolicy(0.6), path=tmp_path)


def test_a_crash_saves_the_episodes(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    with pytest.raises(OSError, match="sensor") as caught:
        run_trial(DosingEnv(OSError("sensor"), 21))
    (directory,) = tmp_path.iterdir()
    assert len(ope.load(directory)) == 10 and str(directory) in caught.value.__notes__[0]


@pytest.mark.parametrize(
    ("options", "message", "max_steps"),
    [
        ({"return_range": None}, "needs return_range", 0),
        ({"method": "hoeffding"}, "no option of collect_until_verdict called 'method'", 0),
        ({"baseline": POLICY, "threshold": None}, "baseline_data=", 0),
        ({"start_states": 100}, "without offline_data", 0),
        ({"max_episodes": 0}, "max_episodes", 0),
        ({"return_range": (0, 0.9)}, "return of 1, outside", 10),
        ({"constraints": [ope.Constraint("costs", maximum=0.5, value_range=(0, 1))]}, "no number under", 42),
    ],
)
@pytest.mark.filterwarnings("ignore::sb3_ope.EvaluationWarning")
def test_bad_input_wastes_few_episodes(options, message, max_steps, tmp_path):
    env = DosingEnv()
    with pytest.raises(ope.InputError, match=message):
        run_trial(env, path=tmp_path, **options)
    assert env.total_steps <= max_steps


class ShiftedStartEnv(StartStateEnv):
    """Starts in the better half of the states."""

    def reset(self, **options):
        super().reset(**options)
        self.state = int(self.np_random.integers(self.observation_space.n // 2, self.observation_space.n))
        return self.state, {}


@pytest.fixture(scope="module")
def offline_data():
    return collect(ope.TabularPolicy(np.full((StartStateEnv.STATE_COUNT, 2), 0.5)), StartStateEnv(), 2500, seed=0)


@pytest.mark.parametrize("start_states", ["offline", 1500])
def test_the_offline_model_saves_episodes(offline_data, start_states):
    options = {"policy": StartStateEnv.POLICY, "threshold": StartStateEnv.VALUE - 0.05}
    counts = np.zeros(2)
    for seed in range(2):
        for index, extra in enumerate([{}, {"offline_data": offline_data, "start_states": start_states}]):
            verdict, data = run_trial(StartStateEnv(), seed=seed, **options, **extra)
            assert verdict.status == "pass" and verdict.lower_bound < StartStateEnv.VALUE
            counts[index] += len(data)
    assert counts[1] < 0.7 * counts[0]


@pytest.mark.parametrize("start_states", [None, 1000, "offline"])
def test_offline_data_from_better_start_states_gives_no_wrong_pass(start_states):
    wrong_data = collect(StartStateEnv.POLICY, ShiftedStartEnv(), 600, seed=0)
    options = {"threshold": StartStateEnv.VALUE + 0.1, "offline_data": wrong_data, "start_states": start_states}
    assert run_trial(StartStateEnv(), StartStateEnv.POLICY, **options)[0].status == "fail"


def test_a_shorter_horizon_cuts_the_returns():
    policy, env = ope.TabularPolicy(np.eye(4)[[3] * 48]), gym.make("CliffWalking-v1", max_episode_steps=6)
    verdict, data = run_trial(env, policy, horizon=3, threshold=-4, return_range=(-5, 0))
    assert verdict.status == "pass" and verdict.lower_bound < -3 < verdict.upper_bound and data.lengths.max() == 6


def test_the_control_variate_does_not_depend_on_a_start_states_position_in_the_batch(offline_data):
    """An ensemble assigns its members to rows in turn, which would give the trial and the resets different means."""
    config, evaluation_config = parse_options({"threshold": 0.5, "return_range": (0, 1)})
    evaluator = Evaluator(offline_data, evaluation_config)
    model = SimpleNamespace(
        predict_values=evaluator.models.get_model().predict_values,
        fit_q_function=lambda *_: lambda times, states, actions: states / 20 + 0.3 * (np.arange(len(states)) % 2),
    )
    evaluation = Evaluator(offline_data, replace(evaluation_config, model=model)).prepare_policy(StartStateEnv.POLICY)
    states = np.arange(StartStateEnv.STATE_COUNT)
    (prediction,) = predict_offline(evaluation, build_criteria(config, evaluation_config), states).values()
    np.testing.assert_allclose(prediction.control.levels, states / 9, atol=0.01)
    assert [prediction.compute_start_values(states[[i]])[0] for i in states] == prediction.control.levels.tolist()


def test_the_model_is_not_fitted_to_the_resumed_episodes(offline_data):
    options = {"env": StartStateEnv(), "policy": StartStateEnv.POLICY, "threshold": 0.55, "max_episodes": 30}
    _, data = run_trial(**options)
    options |= {"resume": data, "start_states": 200}
    with pytest.raises(ope.InputError, match="only the trial's own episodes"):
        run_trial(offline_data=data, **options)
    offline_data = offline_data.take(np.arange(60))
    separate, pooled = (
        run_trial(offline_data=x, **options)[0] for x in (offline_data, ope.concatenate([offline_data, data]))
    )
    assert separate.lower_bound == pooled.lower_bound
