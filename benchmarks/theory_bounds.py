"""Whether each bound is reached: n x MSE of the estimator that should reach it, by simulation.

Run: python -m benchmarks.theory_bounds
"""

import numpy as np

from sb3_ope import theory

N_EPISODES = 2_000
REPETITIONS = 4_000


def create_drifting_chain() -> tuple[theory.TabularMDP, np.ndarray, np.ndarray]:
    """Two states and six steps, with bounds far enough apart to tell which one an estimator reaches.

    The behavior policy soon leaves the noisy state 0, in which the target stays, so pooling the steps helps.
    """
    transition = [[[0.9, 0.1], [0.2, 0.8]], [[0.15, 0.85], [0.05, 0.95]]]
    reward = [[[1.0, 0.0], [0.5, 0.0]], [[0.5, 0.0], [0.0, 0.2]]]
    mdp = theory.TabularMDP(transition, reward, [0.9, 0.1], horizon=6, reward_var=[[2.0, 0.1], [0.1, 0.1]])
    return mdp, np.array([[0.5, 0.5], [0.4, 0.6]]), np.array([[0.9, 0.1], [0.6, 0.4]])


def main() -> None:
    mdp, behavior, target = create_drifting_chain()
    print(f"{mdp}; {REPETITIONS:,} datasets of {N_EPISODES:,} episodes; 95% intervals")
    for estimator, structure in (("dr", "tree"), ("step_model", "dag"), ("model", "stationary")):
        q_hat = theory.q_values(mdp, target) if estimator == "dr" else None
        run = theory.monte_carlo(
            mdp, behavior, target, estimator, q_hat=q_hat, n_episodes=N_EPISODES, repetitions=REPETITIONS
        )
        bound = theory.cramer_rao_bound(mdp, behavior, target, structure)
        verdict = "reached" if run.mse.covers(bound) and not run.heavy_tailed else "NOT reached"
        print(f"  {estimator:11}n x MSE {run.mse}   {structure} bound {bound:.5g}: {verdict}   bias {run.bias}")


if __name__ == "__main__":
    main()
