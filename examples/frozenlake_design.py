"""How many episodes does an optimized behavior policy save when several candidates must be evaluated?

python examples/frozenlake_design.py
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from sb3_ope import theory

HALF_WIDTH = 0.02
OUTPUT_DIRECTORY = Path(__file__).parent / "output"


def train_candidates(mdp: theory.TabularMDP, count: int) -> list[np.ndarray]:
    """Each candidate is optimal in a model of its own 100 episodes, like the result of a training run."""
    explorer = theory.epsilon_greedy(theory.optimal_policy(mdp)[0], 0.6)
    models = (theory.TabularMDP.from_dataset(theory.sample(mdp, explorer, 100, seed=seed)) for seed in range(count))
    return [theory.optimal_policy(model)[0] for model in models]


def main() -> None:
    mdp = theory.TabularMDP.from_env("FrozenLake-v1", horizon=50)
    candidates = train_candidates(mdp, 5)
    values = [theory.value(mdp, candidate) for candidate in candidates]
    print("The candidates' values:", np.round(values, 3))

    def count_episodes(behavior: object) -> float:
        bounds = [theory.cramer_rao_bound(mdp, behavior, candidate, "stationary") for candidate in candidates]
        return theory.episodes_needed(max(bounds), HALF_WIDTH)

    # On-policy, each candidate is evaluated by the mean return of its own episodes.
    own_episodes = [theory.episodes_needed(theory.step_is_variance(mdp, e, e), HALF_WIDTH) for e in candidates]
    results = {
        "on-policy, separate means": (sum(own_episodes), np.average(values, weights=own_episodes)),
        "on-policy, one pooled model": (count_episodes(theory.ChangingBehavior(candidates)), np.mean(values)),
    }
    behaviors = {
        f"best candidate, epsilon {epsilon}": theory.epsilon_greedy(candidates[np.argmax(values)], epsilon)
        for epsilon in (0.1, 0.2, 0.4)
    }
    min_value = 0.8 * max(values)
    behaviors[f"optimized, min_value={min_value:.2f}"] = theory.optimize_behavior(mdp, candidates, min_value=min_value)
    behaviors["optimized"] = theory.optimize_behavior(mdp, candidates)
    results |= {name: (count_episodes(policy), theory.value(mdp, policy)) for name, policy in behaviors.items()}
    labels = [f"{episode_count:,} (mean return {value:.2f})" for episode_count, value in results.values()]
    print(f"Episodes for a 95% interval of ±{HALF_WIDTH} on every candidate:")
    for name, label in zip(results, labels, strict=True):
        print(f"  {name:32}{label}")

    ax = plt.subplots(figsize=(8, 3.5), layout="constrained")[1]
    colors = ["#0072B2" if name.startswith("optimized") else "#999999" for name in results]
    ax.bar_label(ax.barh(list(results), [count for count, _ in results.values()], color=colors), labels, padding=4)
    ax.set(xlabel=f"episodes for ±{HALF_WIDTH} on each of {len(candidates)} candidates")
    ax.margins(x=0.6)
    ax.invert_yaxis()
    OUTPUT_DIRECTORY.mkdir(exist_ok=True)
    plt.savefig(OUTPUT_DIRECTORY / "frozenlake_design.png", dpi=120)
    print(f"The plot is in {OUTPUT_DIRECTORY / 'frozenlake_design.png'}")


if __name__ == "__main__":
    main()
