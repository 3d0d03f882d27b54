"""The second experiment of Jiang and Li (2016): select a mixture by mean - C x standard error, from DR or step IS.

python examples/mountain_car_improvement.py [--full] [--runs N]

``sb3_ope.improve`` follows the same steps, but rejects a normal bound on collapsed weights. This script does not.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from mountain_car_task import (
    MIN_RETURN_BY_STEP,
    OBJECTIVE,
    UNIFORM_POLICY,
    compute_q_values,
    compute_true_value,
    compute_weighted_arrays,
    mix_with_uniform,
    parse_options,
    sample_uniform_dataset,
    save_plot,
)

import sb3_ope as ope
from sb3_ope import estimators
from sb3_ope.estimators.bounds.fixed_sample import compute_normal_lower_bound
from sb3_ope.models.tabular.model import TabularModel
from sb3_ope.safety.improvement.optimum import compute_tabular_optimum
from sb3_ope.safety.improvement.search import split_episodes

ALPHAS = np.arange(10) / 10
Z_VALUES = (0.0, 1.0, 1.645)
COLORS = {"DR": "C0", "step IS": "C1", "baseline DR": "C2"}
ROLLOUT_COUNT = 1000


def iterate_recommendations(
    data: ope.Dataset, is_bad: bool, behavior_value: float
) -> Iterator[tuple[str, float, float]]:
    """(estimator, C, the recommended policy's true gain over the behavior policy). ``is_bad`` minimizes the return."""
    training_data, test_data = map(data.take, split_episodes(data, 0.5))
    trained_policy = compute_tabular_optimum(
        replace(training_data, rewards=-training_data.rewards) if is_bad else training_data, OBJECTIVE, UNIFORM_POLICY
    )
    model, policies = TabularModel(training_data), [mix_with_uniform(trained_policy, alpha) for alpha in ALPHAS]
    scores: dict[str, list[estimators.Scores]] = {name: [] for name in COLORS}
    for policy in policies:
        arrays, q_values = compute_weighted_arrays(policy, test_data), compute_q_values(model, policy, test_data)
        scores["DR"].append(estimators.dr(*arrays, *q_values, gamma=OBJECTIVE.gamma))
        scores["step IS"].append(estimators.step_is(*arrays, gamma=OBJECTIVE.gamma))
        # Where its weights are 0, step IS imputes 0, the maximum return. This form imputes the minimum.
        scores["baseline DR"].append(estimators.dr_baseline(*arrays, MIN_RETURN_BY_STEP, gamma=OBJECTIVE.gamma))
    compute_gain = cache(lambda index: compute_true_value(policies[index], ROLLOUT_COUNT) - behavior_value)
    for name, scores_by_policy in scores.items():
        for z_value in Z_VALUES:
            bounds = [compute_normal_lower_bound(policy_scores.episodes, z_value) for policy_scores in scores_by_policy]
            is_above_behavior = max(bounds) > data.returns(OBJECTIVE.gamma).mean()
            yield name, z_value, compute_gain(np.argmax(bounds)) if is_above_behavior else 0.0


def run_experiment(run_count: int, sizes: tuple[int, ...]) -> pd.DataFrame:
    rng, behavior_value = np.random.default_rng(0), compute_true_value(UNIFORM_POLICY, ROLLOUT_COUNT)
    rows = [
        (kind, size, *row)
        for size in sizes
        for data in (sample_uniform_dataset(size, rng) for _ in range(run_count))
        for kind in ("good", "bad")
        for row in iterate_recommendations(data, kind == "bad", behavior_value)
    ]
    table = pd.DataFrame(rows, columns=["candidates", "episodes", "estimator", "C", "gain"])
    groups = table.groupby(["candidates", "estimator", "C", "episodes"])["gain"]
    return groups.agg(gain="mean", error="sem", harmful=lambda gains: (gains < 0).mean())


def plot_gains(results: pd.DataFrame) -> None:
    _, axes = plt.subplots(1, 2, figsize=(10, 4.5), layout="constrained")
    for ax, kind in zip(axes, ("good", "bad"), strict=True):
        for (name, z_value), rows in results.loc[kind].groupby(["estimator", "C"]):
            sizes = rows.index.get_level_values("episodes")
            style = {"color": COLORS[name], "linestyle": ("-", "--", ":")[Z_VALUES.index(z_value)]}
            ax.errorbar(sizes, rows["gain"], rows["error"], capsize=2, label=f"{name}, C = {z_value:g}", **style)
        ax.set(
            title=f"{kind} candidates",
            xlabel="logged episodes",
            ylabel="true gain over the behavior policy",
            xscale="log",
        )
        ax.set_xticks(sizes, map(str, sizes))
        ax.minorticks_off()
        ax.grid(alpha=0.25)
    save_plot(axes[0], "mountain-car-improvement.png", legend_columns=3)


def main() -> None:
    options = parse_options(__doc__, full_help="up to 5,000 episodes and 20 runs, instead of 600 and 2")
    results = run_experiment(
        options.runs or (20 if options.full else 2), (200, 1000, 5000) if options.full else (200, 600)
    )
    print(results.unstack("episodes").to_string(float_format="{:.2f}".format))
    plot_gains(results)


if __name__ == "__main__":
    main()
