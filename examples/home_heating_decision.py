"""Replace a heating controller: record its days, rank the candidates under a comfort limit, and run one to a verdict.

python examples/home_heating_decision.py

The candidates are functions, so that nothing has to be trained. The paths of SB3 checkpoints work in their place.
"""

from collections.abc import Callable

import gymnasium as gym
import numpy as np
from home_heating_env import compute_rule_actions, simulate_episodes
from stable_baselines3.common.vec_env import DummyVecEnv

import sb3_ope as ope
from sb3_ope.callbacks import collect, collect_until_verdict

DEPLOYED_SETPOINT_C = 21.3
CONSTRAINTS = [ope.Constraint("is_success", minimum=0.9)]  # comfortable on nine days in ten
# Full power all day costs about 25 at the highest prices. A day outside this range would stop the trial with an error.
RETURN_RANGE = (-40, 0)


def make_controller(setpoint_c: float, price_gain: float) -> Callable[[np.ndarray], np.ndarray]:
    """The deployed rule with another setpoint. It heats less when electricity is expensive."""

    def compute_actions(observations: np.ndarray) -> np.ndarray:
        offset = np.array([DEPLOYED_SETPOINT_C - setpoint_c, 0, 0, 0, 0], np.float32)
        return np.clip(compute_rule_actions(observations + offset) - price_gain * (observations[:, 2:3] - 0.2), -1, 1)

    compute_actions.__name__ = f"{setpoint_c} C"  # results show it
    return compute_actions


class ExploringController:
    """A lower setpoint, with Gaussian noise on the heater's power."""

    def action_distribution(self, observations: np.ndarray) -> ope.Gaussian:
        return ope.Gaussian(make_controller(20.3, 1)(observations), 0.3, low=-1, high=1)


def make_homes() -> DummyVecEnv:
    return DummyVecEnv([lambda: gym.make("HomeHeating-v0")] * 4)


def main() -> ope.Verdict:
    deployed = make_controller(DEPLOYED_SETPOINT_C, 0)
    candidates = {f"{setpoint_c} C": make_controller(setpoint_c, 2) for setpoint_c in (20.6, 20.3, 19.6)}

    # 1. Record. Days with exploration show the model what other actions do; ordinary days are the baseline's own.
    exploration_data = collect(ExploringController(), make_homes(), 200, seed=0)
    deployed_data = collect(deployed, make_homes(), 400, seed=1)

    # 2. Rank offline. The cheapest controller need not be comfortable enough.
    ranking = ope.compare(candidates, exploration_data, baseline=deployed, constraints=CONSTRAINTS)
    print(ranking, end="\n\n")
    if ranking.best is None or ranking.best.policy not in candidates:
        raise SystemExit("No candidate is predicted to satisfy the constraint. Keep the deployed controller.")

    # 3. Run the best one in real homes, until it has provably passed or failed. The model has no say in the verdict.
    verdict, trial_data = collect_until_verdict(
        candidates[ranking.best.policy],
        make_homes(),
        baseline_data=deployed_data,
        return_range=RETURN_RANGE,
        constraints=CONSTRAINTS,
        seed=2,
    )
    print(f"After {len(trial_data)} days, {verdict}", end="\n\n")

    for name, controller in {"deployed": deployed, **candidates}.items():
        days = simulate_episodes(controller, 5000, seed=3)
        mean_return = days.rewards.sum(axis=1).mean()
        print(f"True values of {name}: return {mean_return:.2f}, success rate {days.is_success.mean():.1%}")
    return verdict


if __name__ == "__main__":
    main()
