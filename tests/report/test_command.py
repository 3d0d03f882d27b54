import json

import gymnasium as gym
from stable_baselines3 import DQN
from typer.testing import CliRunner

from sb3_ope.callbacks import collect
from sb3_ope.cli import app


def test_evaluate_writes_a_report_and_keeps_its_json_clean(tmp_path):
    env = gym.make("CartPole-v1", max_episode_steps=4)
    model = DQN("MlpPolicy", env, buffer_size=1, seed=0)
    model.save(tmp_path / "agent.zip")
    collect(model, env, n_episodes=8, epsilon=0.5).save(tmp_path / "episodes")
    arguments = ["evaluate", str(tmp_path), "--json", "--report", str(tmp_path / "out.html")]
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    assert json.loads(result.stdout)["results"][0]["policy"] == "agent.zip"
    assert "agent.zip" in (tmp_path / "out.html").read_text(encoding="utf-8")


def test_the_report_path_is_checked_before_the_dataset_is_opened(tmp_path):
    result = CliRunner().invoke(app, ["evaluate", str(tmp_path), "--report", str(tmp_path / "absent/out.html")])
    assert "there is no directory" in str(result.exception)
