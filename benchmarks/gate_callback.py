"""OffPolicyEvalCallback on CartPole: its estimates and their cost, beside a fit from scratch and real roll-outs.

python -m benchmarks.gate_callback
"""

import time
from dataclasses import replace

from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

import sb3_ope as ope
from sb3_ope.callbacks import OffPolicyEvalCallback


class ComparingCallback(OffPolicyEvalCallback):
    def _estimate_policy(self) -> ope.Estimate:
        start = time.process_time()
        warm = super()._estimate_policy()
        middle = time.process_time()
        cold = ope.evaluate(self.model, replace(self._data))
        seconds = middle - start, time.process_time() - middle
        truth, _ = evaluate_policy(self.model, make_vec_env("CartPole-v1", 20, seed=1000), 200)
        cells = (
            f"{x.value:.0f} ({x.format_interval()}) | {spent:.1f}"
            for x, spent in zip((warm, cold), seconds, strict=True)
        )
        print(f"| {self.num_timesteps:,} | {truth:.0f} | {' | '.join(cells)} |", flush=True)
        return warm


def main() -> None:
    print("| Step | Truth | Callback | CPU s | From scratch | CPU s |\n|---|---|---|---|---|---|")
    model = PPO("MlpPolicy", make_vec_env("CartPole-v1", 4, seed=0), n_steps=512, batch_size=256, seed=0, device="cpu")
    model.learn(16_000, callback=ComparingCallback(eval_freq=1000, verbose=0))


if __name__ == "__main__":
    main()
