"""The discrete part of a transition, which classifiers predict: few-valued columns, and atoms of continuous ones."""

from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from sb3_ope.models.neural.encoding import FeatureEncoder, Standardizer
from sb3_ope.models.neural.heads import Classifier
from sb3_ope.models.neural.training import TrainingConfig

_MAX_COLUMN_VALUES = 8  # heuristic: a numeric column with more values is easier to regress
_MAX_CLASSES = 256  # of one classifier. Heuristic: about what its 32 hidden units can separate
_MAX_CLASSIFIERS = 4  # bounds the time of a fit; further columns are regressed
_MIN_ATOM_SHARE = 0.3  # heuristic: the residuals' copula reproduces smaller atoms well enough
_ATOM_TOLERANCE = 1e-6  # of a column's magnitude: about ten float32 roundings


class Event(NamedTuple):
    """A discrete variable of one column: its next value, or whether its next value or its change equals ``atom``.

    Atoms model contacts that are exactly 0, saturations, and setpoints that seldom jump.
    """

    column: int
    kind: Literal["value", "value_atom", "change_atom"]
    atom: float = 0.0
    tolerance: float = 0.0

    def observe_outcomes(self, states: np.ndarray, next_states: np.ndarray) -> np.ndarray:
        values = next_states[:, self.column]
        if self.kind == "value":
            return values
        offset = states[:, self.column] if self.kind == "change_atom" else 0
        return (np.abs(values - offset - self.atom) <= self.tolerance).astype(np.float32)


def _list_events(
    states: np.ndarray, next_states: np.ndarray, is_categorical: np.ndarray, columns: list[int], *, use_atoms: bool
) -> list[Event]:
    """Return few-valued columns, fewest values first, and then atoms."""
    counts = {column: len(np.unique(np.append(states[:, column], next_states[:, column]))) for column in columns}
    max_count = min(_MAX_COLUMN_VALUES, len(states) / 10)
    few_valued = [column for column in columns if is_categorical[column] or counts[column] <= max_count]
    events = [Event(column, "value") for column in sorted(few_valued, key=counts.__getitem__)]
    for column in sorted(set(columns) - set(few_valued)) if use_atoms else []:
        values = next_states[:, column]
        tolerance, atoms = _ATOM_TOLERANCE * float(np.abs(values).max()), {}
        for kind, outcomes in (("value_atom", values), ("change_atom", values - states[:, column])):
            ordered = np.sort(outcomes)
            sizes = np.searchsorted(ordered, ordered + tolerance, side="right") - np.arange(len(ordered))
            atom = float(ordered[sizes.argmax() + sizes.max() // 2])
            atoms[Event(column, kind, atom, tolerance)] = sizes.max() / len(ordered)  # type: ignore[arg-type]
        if _MIN_ATOM_SHARE <= atoms[event := max(atoms, key=atoms.__getitem__)] < 1:
            events.append(event)
    return events


def _group_events(outcomes: dict[Event, np.ndarray]) -> list[tuple[list[Event], np.ndarray]]:
    """Assign each event to the first group with room. Return each group's events and each row's joint class."""
    groups: list[tuple[list[Event], np.ndarray]] = []
    for event, values in outcomes.items():
        codes = np.unique(values, return_inverse=True)[1]
        for index, (events, labels) in enumerate([*groups, ([], np.zeros_like(codes))][:_MAX_CLASSIFIERS]):
            joint_labels = np.unique(labels * (codes.max() + 1) + codes, return_inverse=True)[1]
            if joint_labels.max() < _MAX_CLASSES:
                groups[index : index + 1] = [([*events, event], joint_labels)]
                break
    return groups


class DiscreteEvents:
    """A chain of classifiers. Each predicts the joint outcome of a group of events, given the earlier groups.

    An outcome tensor has one column for each of ``events``.

    :param steps: the logged steps to fit to.
    :param inputs: [N, F], for every logged step.
    :param columns: the state columns that may become events.
    """

    def __init__(
        self,
        encoder: FeatureEncoder,
        steps: np.ndarray,
        inputs: Tensor,
        columns: list[int],
        config: TrainingConfig,
        *,
        use_atoms: bool,
    ) -> None:
        self.encoder, rows = encoder, encoder.data.rows[steps]
        states, next_states = encoder.columns.values[rows], encoder.columns.values[rows + 1]
        candidates = _list_events(states, next_states, encoder.columns.is_categorical, columns, use_atoms=use_atoms)
        groups = _group_events({event: event.observe_outcomes(states, next_states) for event in candidates})
        self.events = [event for events, _ in groups for event in events]
        self.value_columns = [event.column for event in self.events if event.kind == "value"]
        self.columns = torch.as_tensor([event.column for event in self.events], dtype=torch.long, device=encoder.device)
        traits = [(event.kind == "value", event.kind == "change_atom", event.atom) for event in self.events]
        is_value, self.is_change_atom, self.atoms = encoder.to_tensor(np.reshape(traits, (-1, 3))).T
        self.is_value = is_value > 0

        outcomes = self.observe_outcomes(rows, rows + 1)
        self.standardize = Standardizer(outcomes)
        # An outcome is rare if it is not what persistence, or an atom, predicts.
        is_switch = outcomes != torch.where(self.is_value, self.observe_outcomes(rows, rows), 1)
        self.heads: list[tuple[Classifier, Tensor, Tensor]] = []
        start, inputs, features = 0, inputs[steps], self.standardize(outcomes)
        for events, labels in groups:
            group, firsts = slice(start, start := start + len(events)), np.unique(labels, return_index=True)[1]
            is_rare = is_switch[:, group].any(dim=1).cpu().numpy()
            head = Classifier(
                inputs, encoder.to_tensor(labels).long(), len(firsts), config.select_rows(steps), is_rare=is_rare
            )
            self.heads.append((head, outcomes[firsts][:, group], features[firsts][:, group]))
            inputs = torch.cat([inputs, features[:, group]], dim=1)

    def observe_outcomes(self, rows: np.ndarray, next_rows: np.ndarray) -> Tensor:
        """Return the outcomes between these rows of the logged states, [n, E]."""
        states, next_states = self.encoder.columns.values[rows], self.encoder.columns.values[next_rows]
        outcomes = [event.observe_outcomes(states, next_states) for event in self.events]
        return self.encoder.to_tensor(np.reshape(outcomes, (len(self.events), len(rows))).T)

    def sample_outcomes(self, inputs: Tensor, uniforms: Tensor) -> Tensor:
        """``uniforms`` has one column for each classifier."""
        outcomes = [inputs[..., :0]]
        for index, (head, class_outcomes, class_features) in enumerate(self.heads):
            labels = (head(inputs).cumsum(dim=-1)[..., :-1] < uniforms[..., index, None]).sum(dim=-1)
            outcomes.append(class_outcomes[labels])
            inputs = torch.cat([inputs, class_features[labels]], dim=-1)
        return torch.cat(outcomes, dim=-1)

    def compute_residuals(self, inputs: Tensor, outcomes: Tensor) -> tuple[Tensor, Tensor]:
        """Return the standardized outcomes minus their predicted means, and each row's negative log-likelihood."""
        features, residuals, losses, start = self.standardize(outcomes), [inputs[..., :0]], inputs[..., 0] * 0, 0
        for head, _, class_features in self.heads:
            observed, probabilities = features[..., start : (start := start + class_features.shape[1])], head(inputs)
            residuals.append(observed - probabilities @ class_features)
            labels = (2 * observed @ class_features.T - class_features.square().sum(dim=1)).argmax(dim=-1)
            losses = losses - probabilities.gather(-1, labels[..., None])[..., 0].clamp(min=1e-4).log()
            inputs = torch.cat([inputs, observed], dim=-1)
        return torch.cat(residuals, dim=-1), losses

    def flag_determined_columns(self, outcomes: Tensor) -> Tensor:
        """Return which of ``columns`` the outcomes fix exactly."""
        return self.is_value | (outcomes > 0)

    def apply_outcomes(self, states: Tensor, next_states: Tensor, outcomes: Tensor) -> Tensor:
        """Overwrite the columns of ``next_states`` that the outcomes determine."""
        if self.events:
            values = torch.where(self.is_value, outcomes, self.atoms + self.is_change_atom * states[..., self.columns])
            is_determined = self.flag_determined_columns(outcomes)
            next_states[..., self.columns] = torch.where(is_determined, values, next_states[..., self.columns])
        return next_states
