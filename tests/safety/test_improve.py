import zipfile

import gymnasium as gym
import joblib
import numpy as np
import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC, TD3
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.torch_layers import FlattenExtractor
from stable_baselines3.common.vec_env import VecNormalize

import sb3_ope as ope
from benchmarks.gate_tasks import make_bandit, make_random_mdp, repeat_for_each_state, simulate_training_run
from sb3_ope import theory
from sb3_ope.callbacks import RecordCallback
from sb3_ope.models.protocols import Objective
from sb3_ope.safety.improvement.optimum import compute_tabular_optimum
from sb3_ope.safety.improvement.search import split_episodes
from tests.callbacks.envs import BOX, DISCRETE, make_small_model, make_walk_envs

MDP = make_bandit([0.2, 0.8])
GOOD, BAD, BEHAVIOR = (ope.TabularPolicy(repeat_for_each_state(MDP, probs)) for probs in ([0, 1], [1, 0], [0.5, 0.5]))
DATA = theory.sample(MDP, BEHAVIOR, 1000)


def run_improve(candidates, data=DATA, **options):
    return ope.improve(candidates, data, **{"baseline": BEHAVIOR, "return_range": (0, 1)} | options)


def test_the_recommendation_is_truly_better_by_at_least_its_bound():
    mdp, behavior = make_random_mdp(5, 2), ope.TabularPolicy(np.full((6, 2), 0.5))
    improvement = run_improve(None, theory.sample(mdp, behavior, 3000), baseline=behavior)
    gain = theory.value(mdp, improvement) - theory.value(mdp, behavior)
    assert 0 < improvement.verdict.lead_lower_bound == max(v.lead_lower_bound for v in improvement.verdicts) < gain
    assert (improvement.verdict.episodes, improvement.verdict.delta) == (1500, 0.0125)


def test_a_bad_candidate_leaves_the_baseline():
    improvement = run_improve({"[red]bad": BAD})
    assert not improvement.improved and improvement.policy is BEHAVIOR and improvement.baseline_share == 1
    assert "keep the baseline" in repr(improvement) and "[red]bad + 25% baseline" in repr(improvement)


def test_too_little_data_leaves_the_baseline_with_advice():
    improvement = run_improve([GOOD], DATA.take(np.arange(20)))
    assert not improvement.improved and "collect(" in repr(improvement)


@pytest.mark.parametrize("goal", [{}, {"threshold": 0.6}, {"max_risk": 0.4, "bad_below": 0.5}])
def test_the_best_of_several(goal):
    improvement = run_improve([BAD, GOOD], mix=(0, 0.5), **goal)
    assert improvement.policy is GOOD and improvement.verdict.delta == 0.0125 and improvement.verdict.episodes == 1000


def test_a_trainer_sees_only_the_first_part():
    seen = []
    improvement = run_improve(lambda part: seen.append(part) or GOOD, train_share=0.3)
    np.testing.assert_array_equal(seen[0].actions, DATA.actions[:300])
    assert improvement.verdict.episodes == 700


def test_training_episodes_end_before_any_test_episode_begins():
    data = simulate_training_run(np.random.default_rng(0), np.array([0.2, 0.8]), 30, envs=4, steps=3)
    train, test = map(data.take, split_episodes(data, 0.45))
    assert (train.segments["clock"] + train.lengths).max() <= test.segments["clock"].min()
    assert (len(train), len(test)) == (16, 22)


def test_the_optimum_plans_ahead_and_takes_no_unlogged_action():
    def make_episode(states, actions, rewards):
        return {"observations": states, "actions": actions, "rewards": rewards}

    episodes = [make_episode([0, 3], [0], [-3]), make_episode([0, 1, 3], [1, 1], [-4, 2])]
    data = ope.from_episodes(episodes, action_space=spaces.Discrete(3))
    policy = compute_tabular_optimum(data, Objective(1.0, 5), ope.TabularPolicy(np.tile([0.2, 0.3, 0.5], (4, 1))))
    np.testing.assert_allclose(policy.probs[:3], [[0, 1, 0], [0, 1, 0], [0.2, 0.3, 0.5]])


def test_a_saved_improvement_plays_the_mixture_in_evaluate_policy(tmp_path):
    env = gym.make("FrozenLake-v1", desc=["SG", "HH"], is_slippery=False, max_episode_steps=1)
    mdp, behavior = theory.TabularMDP.from_env(env), ope.TabularPolicy(np.full((4, 4), 0.25))
    improvement = run_improve(None, theory.sample(mdp, behavior, 400), baseline=behavior, mix=[0.5])
    improvement.save(tmp_path / "improvement")
    loaded = ope.Improvement.load(tmp_path / "improvement", seed=0)
    assert repr(loaded) == repr(improvement)
    assert evaluate_policy(loaded, Monitor(env), 600)[0] == pytest.approx(0.5 + 0.5 / 4, abs=0.06)
    assert loaded.predict(0)[0].shape == ()


def wrap_in_improvement(policy):
    return ope.Improvement(policy, None, 1.0, (), policy.observation_space, policy.action_space)


@pytest.mark.parametrize(("algorithm", "space"), [(PPO, DISCRETE), (PPO, BOX), (DQN, DISCRETE), (SAC, BOX), (TD3, BOX)])
def test_networks_are_saved_with_their_statistics_and_no_pickle(algorithm, space, tmp_path):
    policy_kwargs = {"net_arch": [8], "activation_fn": torch.nn.ELU}
    policy_kwargs |= {"share_features_extractor": False} if algorithm is PPO else {}
    env = VecNormalize(make_walk_envs(space))
    model = make_small_model(
        algorithm, env, policy_kwargs=policy_kwargs, **{} if algorithm is PPO else {"gradient_steps": 0}
    ).learn(32)
    policy = ope.load_policy(model)
    wrap_in_improvement(policy).save(tmp_path / "improvement.npz")
    with zipfile.ZipFile(tmp_path / "improvement.npz") as archive:
        assert all(np.load(archive.open(name), allow_pickle=False).dtype != object for name in archive.namelist())
    loaded = ope.Improvement.load(tmp_path / "improvement.npz")
    raw = np.random.default_rng(0).normal([102, 0], 3, (50, 2)).astype(np.float32)
    expected, _ = model.predict(env.normalize_obs(raw), deterministic=True)
    np.testing.assert_allclose(loaded.predict(raw)[0], expected, atol=1e-5)
    assert loaded.predict(raw[0])[0].shape == space.shape
    assert loaded.metadata.training_points == policy.metadata.training_points != ()


class Extractor(FlattenExtractor):
    pass


def test_what_only_pickle_could_save_is_refused(tmp_path):
    model = make_small_model(PPO, make_walk_envs(), policy_kwargs={"features_extractor_class": Extractor})
    with pytest.raises(ope.InputError, match="code of its own"):
        wrap_in_improvement(ope.load_policy(model)).save(tmp_path / "improvement")
    assert not list(tmp_path.iterdir())
    (tmp_path / "other.npz").write_text("not an archive")
    with pytest.raises(ope.InputError, match="cannot be read"):
        ope.Improvement.load(tmp_path / "other.npz")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"baseline": "logged"}, "Pass the policy itself"),
        ({"mix": (0, 1)}, "mix is"),
        ({"train_share": 1}, "leaves one part"),
        ({"return_range": None}, "needs return_range"),
    ],
)
def test_bad_input(options, message):
    with pytest.raises(ope.InputError, match=message):
        run_improve(None, **options)


def test_more_mixtures_do_not_run_a_policy_more_often():
    class CountingPolicy(ope.TabularPolicy):
        call_count = 0

        def action_distribution(self, observations):
            self.call_count += len(observations) == 400
            return super().action_distribution(observations)

    episodes = [{"observations": [0, 0], "actions": [a], "rewards": [a], "probs": [[0.5, 0.5]]} for a in [0, 1] * 200]
    call_count = []
    for mix in ((0.1, 0.2), (0.1, 0.2, 0.3, 0.4, 0.5)):
        candidate, baseline = CountingPolicy([[0.1, 0.9]]), CountingPolicy([[0.5, 0.5]])
        ope.improve([candidate], ope.from_episodes(episodes), baseline=baseline, mix=mix, return_range=(0, 1))
        call_count.append((candidate.call_count, baseline.call_count))
    assert call_count[0] == call_count[1] and min(call_count[0]) > 0


def test_a_later_check_omits_the_episodes_that_improve_trained_on(tmp_path):
    improvement = run_improve(None)
    improvement.save(tmp_path / "first")
    loaded = ope.Improvement.load(tmp_path / "first")
    ope.improve([GOOD], DATA, baseline=loaded, threshold=0.5, return_range=(0, 1), mix=[0.5]).save(tmp_path / "nested")
    options = {"threshold": 0.6, "return_range": (0, 1)}
    for policy in (improvement, loaded, ope.MixturePolicy(GOOD, loaded), ope.Improvement.load(tmp_path / "nested")):
        verdict = ope.safety_check(policy, DATA, **options)
        assert (verdict.episodes, verdict.delta) == (500, 0.0125)
    verdict = ope.safety_check(loaded, theory.sample(MDP, BEHAVIOR, 1000, seed=1), **options)
    assert (verdict.episodes, verdict.delta) == (1000, 0.05)


def test_a_saved_network_is_not_checked_on_its_training_run(tmp_path):
    model = make_small_model(PPO, make_walk_envs(end_probability=0, noise=0)).learn(
        64, RecordCallback(tmp_path / "run")
    )
    options = {"threshold": 22, "return_range": (21, 33), "advise": False}
    for network in (model, model.policy):  # the second has no record of its training
        wrap_in_improvement(ope.load_policy(network)).save(tmp_path / "saved")
        loaded = ope.Improvement.load(tmp_path / "saved")
        for policy in (loaded, ope.MixturePolicy(loaded, loaded)):
            assert ope.safety_check(policy, tmp_path / "run", **options).episodes == 0


def test_a_failed_save_leaves_the_earlier_file(tmp_path, monkeypatch):
    improvement = run_improve([GOOD])
    improvement.save(tmp_path / "saved")
    monkeypatch.setattr(np, "savez_compressed", lambda file, **arrays: file.write(b"PK") / 0)
    with pytest.raises(ZeroDivisionError):
        improvement.save(tmp_path / "saved")
    assert repr(ope.Improvement.load(tmp_path / "saved")) == repr(improvement) and len(list(tmp_path.iterdir())) == 1


def test_parallel_workers_give_the_same_verdicts():
    with joblib.parallel_config(backend="threading"):
        assert repr(run_improve([BAD, GOOD], n_jobs=2)) == repr(run_improve([BAD, GOOD]))
