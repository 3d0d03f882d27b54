"""The terms of a variance, stacked by step."""

from typing import TYPE_CHECKING

import numpy as np

from sb3_ope.theory.variance.decomposition import DRVariance

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLORS = {"start": "#999999", "transition": "#0072B2", "reward": "#56B4E9", "Q-hat error": "#E69F00"}
_OMITTED_SHARE = 1e-3


def get_labeled_terms(terms: DRVariance) -> dict[str, np.ndarray]:
    start = np.pad([terms.start], (0, len(terms.reward) - 1))
    return dict(zip(_COLORS, (start, terms.transition, terms.reward, terms.q_error), strict=True))


def plot_terms(terms: DRVariance, horizon: float, title: str, ax: "Axes | None") -> "Axes":
    """The final steps, which hold 0.1% of the variance, are omitted."""
    if ax is None:
        import matplotlib.pyplot as plt

        ax = plt.subplots(figsize=(7, 4), layout="constrained")[1]
    layers = get_labeled_terms(terms)
    cumulative = np.cumsum(sum(layers.values()))
    total = cumulative[-1]
    step_count = int(np.searchsorted(cumulative, (1 - _OMITTED_SHARE) * total)) + 1 if total else len(cumulative)
    bottom, edges = np.zeros(step_count), np.arange(step_count + 1) - 0.5
    for label, layer in layers.items():
        if layer.any():
            top = bottom + layer[:step_count]
            ax.stairs(top, edges, baseline=bottom, fill=True, color=_COLORS[label], label=f"{label}: {layer.sum():.3g}")
            bottom = top
    ax.set(
        xlabel="step" if horizon in (step_count, np.inf) else f"step (the first {step_count:,} of {horizon:,})",
        ylabel="variance per episode",
        title=title,
        xlim=(edges[0], edges[-1]),
        ylim=(0, None),
    )
    ax.locator_params(axis="x", integer=True)
    if total:
        ax.legend(reverse=True)
    return ax
