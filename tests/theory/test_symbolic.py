import inspect
import subprocess
import sys
import textwrap

import pytest

from sb3_ope import theory
from sb3_ope.theory.mdp.kernel import TransitionKernel
from sb3_ope.theory.variance import recursions
from sb3_ope.theory.verification import identities
from sb3_ope.theory.verification.enumeration import build_difference_mdp, build_three_step_mdp
from tests.theory.cases import create_random_problem


def test_every_identity_is_proved():
    report = theory.verify_symbolic()
    assert report.passed and len(report.identities) == 22
    assert "FAILED" not in str(report)


def compute_variances():
    problem = create_random_problem(0)
    return [row.variance for row in theory.efficiency(*problem).rows]


@pytest.mark.parametrize(
    ("owner", "name", "correct", "wrong", "failures"),
    [
        (
            TransitionKernel,
            "_reward_offsets",
            "2 * probability * offsets",
            "0 * probability",
            {"decomposition", "tree", "dag"},
        ),
        (recursions.DRTerms, "__init__", "process.gamma**2", "process.gamma", {"decomposition", "tree"}),
        (recursions.DRTerms, "add_step", "error -= ", "error += ", {"decomposition"}),
        (recursions.MarkovNumerators, "compute_step_numerator", "masses[i] * masses[j]", "masses[i]", {"dag"}),
        (recursions.MarkovNumerators, "compute_pooled_numerator", " + weighted_values", "", {"stationary"}),
        (recursions, "iterate_trajectory_is_moments", "u1 * gamma * 2", "u1 * gamma", {"trajectory_is"}),
    ],
)
def test_a_wrong_formula_fails_the_identities_and_changes_the_variances(
    monkeypatch, owner, name, correct, wrong, failures
):
    """Both happening shows that they share the code. The first case drops the covariance of r and V(s')."""
    before, original = compute_variances(), vars(owner)[name]
    function = getattr(original, "func", original)
    source, scope = textwrap.dedent(inspect.getsource(function)), dict(function.__globals__)
    assert source.count(correct) == 1
    exec(source.replace(correct, wrong), scope)
    monkeypatch.setattr(owner, name, scope[name] if function is original else property(scope[name].func))
    monkeypatch.setattr(identities, "MODEL_BUILDERS", (build_three_step_mdp,))

    report = theory.verify_symbolic()
    assert not report and "FAILED" in str(report)
    failed = {identity.name for identity in report.identities if not identity.holds}
    assert failed == failures
    assert compute_variances() != pytest.approx(before)


def test_a_wrong_cross_term_fails_the_identities_of_a_difference(monkeypatch):
    terms = [(1, 0, 0), (-1, 0, 1), (1, 1, 1)]
    monkeypatch.setattr(recursions, "get_bilinear_terms", lambda targets: terms)
    failed = {name for (name, _), holds in identities.check_identities(build_difference_mdp).items() if not holds}
    assert failed == {f"difference_{name}" for name in ("decomposition", "trajectory_is", "tree", "dag")}


def test_importing_theory_loads_no_heavy_library():
    heavy = "{'torch', 'sympy', 'statsmodels', 'matplotlib', 'pandas'}"
    code = f"import sys, sb3_ope.theory; print(sorted({heavy} & sys.modules.keys()))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "[]\n"
