"""The public entry point of the symbolic checks."""

from dataclasses import dataclass
from typing import NamedTuple

_CLAIMS = {
    "value": "The backups give the target's expected return",
    "unbiased": "DR is unbiased for any Q-hat",
    "decomposition": "The start, transition, reward and Q-hat terms sum to Var(DR)",
    "trajectory_is": "The recursion for trajectory IS gives its second moment",
    "attains": "DR with the true Q attains the tree bound",
    "tree": "The tree bound equals the one from the Fisher information",
    "dag": "The DAG bound equals the one from the Fisher information",
    "stationary": "The stationary bound equals the one from the Fisher information",
    "difference_decomposition": "For a difference of two values, the terms sum to the variance of paired DR",
    "difference_trajectory_is": "For a difference, the recursion for trajectory IS gives its second moment",
    "difference_attains": "For a difference, paired DR with the true Q attains the tree bound",
    "difference_tree": "For a difference, the tree bound equals the one from the Fisher information",
    "difference_dag": "For a difference, the DAG bound equals the one from the Fisher information",
    "difference_stationary": "For a difference, the stationary bound equals the one from the Fisher information",
}


class Identity(NamedTuple):
    name: str
    claim: str
    model: str
    holds: bool


@dataclass(frozen=True)
class SymbolicReport:
    """True if every identity holds."""

    identities: tuple[Identity, ...]

    @property
    def passed(self) -> bool:
        return all(identity.holds for identity in self.identities)

    def __bool__(self) -> bool:
        return self.passed

    def __repr__(self) -> str:
        lines = []
        for model in dict.fromkeys(identity.model for identity in self.identities):
            lines.append(f"An MDP of {model}:")
            lines += [f"  {'proved' if i.holds else 'FAILED'}  {i.claim}" for i in self.identities if i.model == model]
        return "\n".join(lines)


def verify_symbolic() -> SymbolicReport:
    """Run the numeric functions' recursions on SymPy polynomials, and compare with an enumeration of trajectories.

    Each identity is exact, and holds for all values of the symbols in an MDP of two states and two actions.
    """
    from sb3_ope.theory.verification import identities  # loads SymPy

    results = (result for model in identities.MODEL_BUILDERS for result in identities.check_identities(model).items())
    return SymbolicReport(tuple(Identity(name, _CLAIMS[name], model, holds) for (name, model), holds in results))
