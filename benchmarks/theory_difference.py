"""Whether the paired difference of compare(..., baseline=) attains the Cramer-Rao bounds of a difference.

Run: python -m benchmarks.theory_difference
"""

import numpy as np

import sb3_ope as ope
from benchmarks.theory_bounds import create_drifting_chain
from sb3_ope import theory

EPISODE_COUNT = 500
TRIAL_COUNT = 100
ESTIMATORS = ("dr", "marginal_dr")


def main() -> None:
    mdp, behavior, target = create_drifting_chain()
    baseline = np.array([[0.8, 0.2], [0.6, 0.4]])
    print(theory.efficiency(mdp, behavior, target, baseline=baseline))
    truth = theory.value(mdp, target) - theory.value(mdp, baseline)
    datasets = [theory.sample(mdp, behavior, EPISODE_COUNT, seed=seed) for seed in range(TRIAL_COUNT)]
    print("| Estimator | n x MSE | Standard error | n x variance that the interval implies | Coverage |")
    for name in ESTIMATORS:
        policies, deployed = [ope.TabularPolicy(target)], ope.TabularPolicy(baseline)
        differences = [ope.compare(policies, data, name, baseline=deployed)[0].difference for data in datasets]
        value, low, high = np.array([(item.value, item.low, item.high) for item in differences]).T
        squares, implied = EPISODE_COUNT * (value - truth) ** 2, EPISODE_COUNT * ((high - low) / 2 / 1.96) ** 2
        print(
            f"| `{name}` | {squares.mean():.3g} | {squares.std() / TRIAL_COUNT**0.5:.2g} | {np.median(implied):.3g} "
            f"| {np.mean((low <= truth) & (truth <= high)):.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
