"""The names that ``import sb3_ope`` offers."""

from sb3_ope.api.evaluation import compare, evaluate
from sb3_ope.api.ranking import Ranking
from sb3_ope.behavior.probabilities import with_behavior
from sb3_ope.common.errors import EvaluationWarning, InputError
from sb3_ope.data.dataset import Dataset
from sb3_ope.data.pooling import concatenate
from sb3_ope.evaluation.constraint import Constraint
from sb3_ope.evaluation.planning.plan import CollectionPlan
from sb3_ope.evaluation.planning.planner import plan_collection
from sb3_ope.models.protocols import Model, Prediction
from sb3_ope.models.simulator import SimulatedStep, Simulator, SimulatorModel
from sb3_ope.policies.distributions import Categorical, Deterministic, Gaussian, MultiCategorical
from sb3_ope.policies.mixture import MixturePolicy
from sb3_ope.policies.protocol import Policy
from sb3_ope.policies.sb3.policy import load_policy
from sb3_ope.policies.tabular import TabularPolicy
from sb3_ope.readers.episodes import from_episodes
from sb3_ope.readers.load import load
from sb3_ope.readers.replay_buffer.reader import from_replay_buffer
from sb3_ope.results.estimate import Difference, Estimate
from sb3_ope.safety.gate import safety_check, safety_check_all
from sb3_ope.safety.improvement.result import Improvement
from sb3_ope.safety.improvement.search import improve
from sb3_ope.safety.verdict import Verdict

__all__ = [
    "Categorical",
    "CollectionPlan",
    "Constraint",
    "Dataset",
    "Deterministic",
    "Difference",
    "Estimate",
    "EvaluationWarning",
    "Gaussian",
    "Improvement",
    "InputError",
    "MixturePolicy",
    "Model",
    "MultiCategorical",
    "Policy",
    "Prediction",
    "Ranking",
    "SimulatedStep",
    "Simulator",
    "SimulatorModel",
    "TabularPolicy",
    "Verdict",
    "compare",
    "concatenate",
    "evaluate",
    "from_episodes",
    "from_replay_buffer",
    "improve",
    "load",
    "load_policy",
    "plan_collection",
    "safety_check",
    "safety_check_all",
    "with_behavior",
]
