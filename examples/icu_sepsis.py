"""How many patients would it take to evaluate a new treatment policy from the clinicians' records?

ICU-Sepsis is an MDP built from real intensive-care records by Kartik Choudhary, Dhawal Gupta and Philip S. Thomas
(MIT license, https://github.com/icu-sepsis/icu-sepsis). It is a benchmark, not medical advice.

    pip install --no-deps icu-sepsis    # only its data file is read, so the old `gym` that it asks for is not needed
    python examples/icu_sepsis.py
"""

from importlib import metadata
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np

from sb3_ope import theory

HORIZON = 500
OUTPUT = Path(__file__).parent / "output"


def load_dynamics() -> dict[str, np.ndarray]:
    try:
        path = metadata.distribution("icu-sepsis").locate_file("icu_sepsis/envs/assets/dynamics.npz")
    except metadata.PackageNotFoundError:
        raise SystemExit("The data is missing. Get it with: pip install --no-deps icu-sepsis") from None
    with np.load(str(path)) as arrays:
        return dict(arrays)


def load_mdp() -> tuple[theory.TabularMDP, np.ndarray]:
    """The MDP and the clinicians' policy."""
    arrays = load_dynamics()
    terminal = np.arange(len(arrays["d_0"]))[-3:]  # death, survival, and the absorbing state that follows both
    mdp = theory.TabularMDP(arrays["tx_mat"], arrays["r_mat"], arrays["d_0"], HORIZON, terminal=terminal)
    return mdp, theory.policy_table(mdp, arrays["expert_policy"])


def select_best_treatments(clinicians: np.ndarray, clinicians_q: np.ndarray) -> np.ndarray:
    """The policy that takes the best of the treatments that clinicians use in at least 5% of a state's visits."""
    return np.eye(clinicians.shape[1])[np.where(clinicians >= 0.05, clinicians_q, -np.inf).argmax(axis=1)]


def main() -> None:
    mdp, clinicians = load_mdp()
    print(f"Survival under the clinicians: {theory.value(mdp, clinicians):.5f}\n")

    # The target changes one decision in ten. If it may also select rare treatments, the variances of IS and DR grow by
    # orders of magnitude, while the Markov bounds hardly change.
    clinicians_q = theory.q_values(mdp, clinicians)[0]
    best = select_best_treatments(clinicians, clinicians_q)
    view = theory.efficiency(mdp, clinicians, 0.9 * clinicians + 0.1 * best, q_hat=clinicians_q, half_width=0.01)
    print(view)

    OUTPUT.mkdir(exist_ok=True)
    view.plot()
    plt.savefig(OUTPUT / "icu_sepsis.png", dpi=120)
    print(f"\nThe terms by step are in {OUTPUT / 'icu_sepsis.png'}")


if __name__ == "__main__":
    main()
