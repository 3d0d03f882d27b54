"""The first experiment of Jiang and Li (2016): the error of six estimators, over data splits and mixture ratios.

python examples/mountain_car_estimates.py [--full] [--runs N]
"""

from collections.abc import Iterator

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
from sb3_ope.models.tabular.model import TabularModel
from sb3_ope.safety.improvement.optimum import compute_tabular_optimum

ALPHAS = (0.0, 0.25, 0.5, 0.75)
TEST_SHARES = (0.02, 0.2, 0.5, 0.8, 0.98)
GAMMA = OBJECTIVE.gamma


def iterate_estimates(
    targets: dict[float, ope.TabularPolicy], data: ope.Dataset
) -> Iterator[tuple[float, str, int, float]]:
    """(alpha, estimator, test episodes, estimate). The episodes outside the test set fit the model."""
    episode_count = len(data)
    for test_size in (*(round(share * episode_count) for share in TEST_SHARES), episode_count):
        test_data = data.take(np.arange(test_size))
        training_data = data.take(np.arange(test_size % episode_count, episode_count))
        model = TabularModel(training_data)
        test_model = TabularModel(test_data) if 2 * test_size == episode_count else None
        for alpha, policy in targets.items():
            arrays = compute_weighted_arrays(policy, test_data)
            baseline_value = estimators.dr_baseline(*arrays, MIN_RETURN_BY_STEP, gamma=GAMMA).value
            yield alpha, "step IS", test_size, estimators.step_is(*arrays, gamma=GAMMA).value
            yield alpha, "step WIS", test_size, estimators.step_wis(*arrays, gamma=GAMMA).value
            yield alpha, "baseline DR", test_size, baseline_value
            yield alpha, "regression", test_size % episode_count, model.compute_value(policy, OBJECTIVE)
            if test_size < episode_count:
                dr_value = estimate_with_dr(model, policy, test_data)
                yield alpha, "DR", test_size, dr_value
            if test_model:
                swapped_value = estimate_with_dr(test_model, policy, training_data)
                yield alpha, "2-fold DR", episode_count, (dr_value + swapped_value) / 2


def estimate_with_dr(model: TabularModel, policy: ope.TabularPolicy, data: ope.Dataset) -> float:
    q_values = compute_q_values(model, policy, data)
    return estimators.dr(*compute_weighted_arrays(policy, data), *q_values, gamma=GAMMA).value


def run_experiment(run_count: int, episode_count: int) -> pd.DataFrame:
    """Relative RMSE, with a row for each alpha and estimator and a column for each test set size."""
    rng = np.random.default_rng(0)
    trained_policy = compute_tabular_optimum(
        sample_uniform_dataset(2 * episode_count // 5, rng), OBJECTIVE, UNIFORM_POLICY
    )
    targets = {alpha: mix_with_uniform(trained_policy, alpha) for alpha in ALPHAS}
    true_values = {alpha: compute_true_value(policy, 20 * episode_count) for alpha, policy in targets.items()}
    print("True values:", ", ".join(f"alpha {alpha}: {value:.2f}" for alpha, value in true_values.items()))
    rows = [
        row for _ in range(run_count) for row in iterate_estimates(targets, sample_uniform_dataset(episode_count, rng))
    ]
    table = pd.DataFrame(rows, columns=["alpha", "estimator", "test episodes", "estimate"])
    table["error"] = (table["estimate"].clip(MIN_RETURN_BY_STEP[0], 0) / table["alpha"].map(true_values) - 1) ** 2
    return table.pivot_table("error", ["alpha", "estimator"], "test episodes") ** 0.5


def plot_errors(errors: pd.DataFrame) -> None:
    _, axes = plt.subplots(1, len(ALPHAS), figsize=(12, 3.8), sharey=True, layout="constrained")
    for ax, alpha in zip(axes, ALPHAS, strict=True):
        for name, row in errors.loc[alpha].iterrows():
            ax.semilogy(row.dropna(), "*" if name == "2-fold DR" else ".-", markersize=9, label=name)
        ax.set(title=f"{alpha:.0%} behavior policy", xlabel="test episodes (the others fit the model)")
        ax.grid(alpha=0.25)
    axes[0].set_ylabel("relative RMSE")
    save_plot(axes[0], "mountain-car-estimates.png", legend_columns=6)


def main() -> None:
    options = parse_options(__doc__, full_help="5,000 episodes and 40 runs, instead of 500 and 3")
    errors = run_experiment(options.runs or (40 if options.full else 3), 5000 if options.full else 500)
    print(errors.to_string(float_format="{:.3f}".format, na_rep=""))
    plot_errors(errors)


if __name__ == "__main__":
    main()
