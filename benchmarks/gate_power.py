"""How many episodes the gate needs to pass a better policy, and how well an inconclusive verdict predicts that.

python -m benchmarks.gate_power [TRIALS]
python -m benchmarks.gate_power TRIALS icu     # needs: pip install --no-deps icu-sepsis
python -m benchmarks.gate_power TRIALS speed
"""

import sys
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

import sb3_ope as ope
from benchmarks.gate_tasks import make_random_mdp
from sb3_ope import theory
from sb3_ope.estimators import trajectory_is
from sb3_ope.estimators.bounds.fixed_sample import compute_bernstein_penalty

POWER = 0.8


@dataclass
class Task:
    mdp: theory.TabularMDP
    behavior: np.ndarray
    target: np.ndarray
    threshold: float

    def run_check(self, episodes: float, rng: np.random.Generator, behavior: Any = None, **options: Any) -> ope.Verdict:
        data = theory.sample(self.mdp, self.behavior if behavior is None else behavior, round(episodes), seed=rng)
        policy = ope.TabularPolicy(self.target)
        return ope.safety_check(policy, data, threshold=self.threshold, return_range=(0, 1), **options)


def make_improvement_task(mdp: theory.TabularMDP, greedy_share: float) -> Task:
    """A uniform behavior policy, a target that is partly optimal, and a threshold halfway between their values."""
    behavior = np.full((mdp.n_states, mdp.n_actions), 1 / mdp.n_actions)
    best = theory.q_values(mdp, theory.optimal_policy(mdp))
    steps = np.minimum(np.arange(mdp.n_states) // 6, mdp.horizon - 1)  # layered states are met at one step only
    greedy = np.eye(mdp.n_actions)[best[steps, np.arange(mdp.n_states)].argmax(axis=1)]
    target = greedy_share * greedy + (1 - greedy_share) * behavior
    return Task(mdp, behavior, target, (theory.value(mdp, behavior) + theory.value(mdp, target)) / 2)


def make_small_tasks() -> dict[str, Task]:
    return {
        "bandit, 4 actions": make_improvement_task(make_random_mdp(1, 4), 0.9),
        "bandit, 10 actions": make_improvement_task(make_random_mdp(1, 10), 0.9),
        "5 steps": make_improvement_task(make_random_mdp(5, 2), 0.6),
        "10 steps": make_improvement_task(make_random_mdp(10, 2), 0.4),
        "5 steps, one final 0 or 1": make_improvement_task(make_random_mdp(5, 2, final_reward_only=True), 0.6),
    }


def make_icu_sepsis_task() -> dict[str, Task]:
    """The candidate of the ICU-Sepsis example, held to a survival rate 3 points under its own."""
    from examples.icu_sepsis import load_mdp, select_best_treatments

    mdp, clinicians = load_mdp()
    best = select_best_treatments(clinicians, theory.q_values(mdp, clinicians)[0])
    target = 0.9 * clinicians + 0.1 * best
    value = theory.value(mdp, target)
    print(f"Survival: clinicians {theory.value(mdp, clinicians):.4f}, candidate {value:.4f}\n")
    return {"ICU-Sepsis": Task(mdp, clinicians, target, value - 0.03)}


def estimate_sample_size(task: Task, trials: int, rng: np.random.Generator, **options: Any) -> float:
    """Robbins-Monro on log n: down after a pass and up otherwise, in the ratio that converges to the power."""
    path = [np.log(500.0)]
    for trial in range(trials):
        passed = bool(task.run_check(np.exp(path[-1]), rng, advise=False, **options))
        path.append(path[-1] + (POWER - passed) / (1 + trial / 10) ** 0.8)
    return float(np.exp(np.mean(path[trials // 4 :])))


def compute_ideal_bernstein_size(task: Task, rng: np.random.Generator) -> float:
    """What Bernstein would need if it were told the best clip and spent no episodes on finding it."""
    data = theory.sample(task.mdp, task.behavior, 100_000, seed=rng)
    ratios = np.log(task.target[data.observations[data.rows], data.actions]) - data.behavior.log_probs
    scores, sizes = trajectory_is(data.rewards, ratios, data.lengths).episodes, np.geomspace(10, 1e7, 1400)
    needed = []
    for clip in np.geomspace(scores.mean(), scores.max(), 40):
        mean, variance = np.minimum(scores, clip).mean(), np.minimum(scores, clip).var()
        bounds = (
            mean - compute_bernstein_penalty(n, variance, clip, 0.05) - ndtri(POWER) * np.sqrt(variance / n)
            for n in sizes
        )
        needed.append(next((n for n, bound in zip(sizes, bounds, strict=True) if bound > task.threshold), np.inf))
    return min(needed)


def format_advice_cell(task: Task, needed: float, trials: int, rng: np.random.Generator) -> str:
    """Suggested over needed, after a check on a quarter of those needed: the median, and the share within 2x."""
    verdicts = [v for v in (task.run_check(needed / 4, rng) for _ in range(trials)) if v.status == "inconclusive"]
    ratios = [(verdict.episodes + (verdict.more_episodes or np.inf)) / needed for verdict in verdicts]
    return f"{np.median(ratios):.2f}, {np.mean(np.abs(np.log2(ratios)) <= 1):.0%}"


def measure_speed() -> None:
    for name, task in make_small_tasks().items():
        data, start = theory.sample(task.mdp, task.behavior, 100_000), time.process_time()
        ope.safety_check(ope.TabularPolicy(task.target), data, threshold=task.threshold, return_range=(0, 1))
        print(f"{name}: {time.process_time() - start:.2f} s of CPU for 100,000 episodes")


def main(trials: str = "2000", which: str = "small") -> None:
    if which == "speed":
        return measure_speed()
    tasks, each = make_icu_sepsis_task() if which == "icu" else make_small_tasks(), int(trials) // 2
    print("| Task | Gate | Bernstein | Ratio | Ratio, ideal clip | Suggested / needed |")
    print("|---|---|---|---|---|---|")
    for name, task in tasks.items():
        rng = np.random.default_rng(0)
        gate, bernstein = (estimate_sample_size(task, each, rng, method=method) for method in ("betting", "bernstein"))
        advice = format_advice_cell(task, gate, max(each // 5, 50), rng)
        ratios = f"{gate / bernstein:.2f} | {gate / compute_ideal_bernstein_size(task, rng):.2f}"
        print(f"| {name} | {gate:,.0f} | {bernstein:,.0f} | {ratios} | {advice} |", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
