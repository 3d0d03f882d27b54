"""The duality gap and CPU time of optimize_behavior on ICU-Sepsis, for three targets and 500 steps.

Run: python -m benchmarks.theory_design [--structure {stationary,dag,tree}] [--min-value V]
"""

import argparse
import time

from examples.icu_sepsis import load_mdp, select_best_treatments
from sb3_ope import theory


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--structure", choices=["stationary", "dag", "tree"], default="stationary")
    parser.add_argument("--min-value", type=float)
    arguments = parser.parse_args()
    mdp, clinicians = load_mdp()
    best = select_best_treatments(clinicians, theory.q_values(mdp, clinicians)[0])
    targets = [clinicians, 0.9 * clinicians + 0.1 * best, best]
    start_time = time.process_time()
    design = theory.optimize_behavior(mdp, targets, arguments.structure, arguments.min_value)
    print(f"{design}\nCPU time: {time.process_time() - start_time:.0f} s")
    reference = max(theory.cramer_rao_bound(mdp, clinicians, target, arguments.structure) for target in targets)
    print(f"Largest bound under the clinicians' policy: {reference:.4g}")


if __name__ == "__main__":
    main()
