"""Exact values, variances and lower bounds on tabular MDPs."""

from sb3_ope.theory.design.behavior_design import BehaviorDesign, optimize_behavior
from sb3_ope.theory.mdp.policy_tables import ChangingBehavior, epsilon_greedy, policy_table
from sb3_ope.theory.mdp.sampling import sample
from sb3_ope.theory.mdp.tabular_mdp import TabularMDP
from sb3_ope.theory.mdp.values import occupancies, optimal_policy, q_values, value
from sb3_ope.theory.variance.bounds import Analysis, analyze, cramer_rao_bound
from sb3_ope.theory.variance.decomposition import DRVariance, dr_variance, step_is_variance, trajectory_is_variance
from sb3_ope.theory.variance.efficiency import efficiency
from sb3_ope.theory.variance.efficiency_table import Efficiency, episodes_needed
from sb3_ope.theory.verification.monte_carlo import Simulation, monte_carlo
from sb3_ope.theory.verification.symbolic import SymbolicReport, verify_symbolic

__all__ = [
    "Analysis",
    "BehaviorDesign",
    "ChangingBehavior",
    "DRVariance",
    "Efficiency",
    "Simulation",
    "SymbolicReport",
    "TabularMDP",
    "analyze",
    "cramer_rao_bound",
    "dr_variance",
    "efficiency",
    "episodes_needed",
    "epsilon_greedy",
    "monte_carlo",
    "occupancies",
    "optimal_policy",
    "optimize_behavior",
    "policy_table",
    "q_values",
    "sample",
    "step_is_variance",
    "trajectory_is_variance",
    "value",
    "verify_symbolic",
]
