"""Plots of estimates. Each function takes and returns matplotlib axes."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, PercentFormatter, StrMethodFormatter

from sb3_ope.common.errors import InputError
from sb3_ope.estimators import ReturnDistribution
from sb3_ope.evaluation.ranking import BaseRanking
from sb3_ope.results.estimate import Difference, Estimate
from sb3_ope.results.model_diagnostics import BacktestStage

_LONGEST_LABEL = 26
_CHARACTERS_PER_INCH = 10
_LINEAR_STEPS = 50
_BINS = 24
_TAIL = 0.005  # a few diverged simulated episodes must not squeeze the rest into one bin
_GREY = "#6b7280"


def plot_ranking(estimates: Sequence[Estimate], ax: Axes | None = None, truth: Sequence[float] | None = None) -> Axes:
    """Values and intervals, by training step if every policy has its own. An unreliable value is not drawn.

    :param truth: each policy's real value, to draw beside its estimates.
    """
    ax = _get_axes(ax)
    positions = _assign_positions(estimates, ax)
    methods = list(dict.fromkeys(estimate.estimator for estimate in estimates))
    # Several estimates of one policy stand side by side.
    gap = np.diff(np.sort(list(positions.values()))).min() if len(positions) > 1 else 1.0
    offset = 0.5 * gap / len(methods) * (len(estimates) > len(positions))

    for index, method in enumerate(methods):
        if rows := [row for row in estimates if row.estimator == method and row.reliable]:
            x = [positions[row.policy] + offset * (index - (len(methods) - 1) / 2) for row in rows]
            _draw_intervals(ax, x, rows, color=f"C{index}", label=f"{method}, {rows[0].confidence * 100:g}% interval")
    _mark_missing(ax, positions, {row.policy for row in estimates if row.reliable})
    if truth is not None:
        ax.plot(
            list(positions.values()), truth, "x", color="black", markersize=9, zorder=3, label="truth (real roll-outs)"
        )
    ax.set_ylabel(f"mean {estimates[0].quantity_name} of one episode")
    ax.grid(alpha=0.25)
    if ax.get_legend_handles_labels()[0]:
        ax.legend(framealpha=0.9)
    return ax


def plot_against_log(ranking: BaseRanking, ax: Axes | None = None) -> Axes:
    """The ranking beside the dataset's mean return, and the baseline's estimate if there is one."""
    ax, logged, baseline = plot_ranking(ranking, ax), ranking[0].logged_value, ranking.baseline
    if not math.isnan(logged):
        ax.axhline(logged, color=_GREY, linestyle="--", linewidth=1, label="dataset average")
    if baseline is not None and baseline.reliable:
        ax.axhspan(baseline.low, baseline.high, color=_GREY, alpha=0.15, linewidth=0, label="baseline's interval")
    return _add_legend_above(ax)


def plot_differences(estimates: Sequence[Estimate], ax: Axes | None = None) -> Axes:
    """Each policy's lead over the baseline, with its paired confidence interval."""
    ax = _get_axes(ax)
    positions = _assign_positions(estimates, ax)
    leads = {row.policy: row.difference for row in reversed(estimates) if row.difference and row.difference.reliable}
    ax.axhline(0, color=_GREY, linewidth=1)
    if leads:
        _draw_intervals(ax, [positions[name] for name in leads], list(leads.values()))
    _mark_missing(ax, positions, set(leads))
    ax.set_ylabel("lead over the baseline")
    ax.grid(alpha=0.25)
    return ax


def plot_agreement(estimates: Sequence[Estimate], ax: Axes | None = None) -> Axes:
    """One policy's estimates, a row each, over a band for the first. An unreliable one gets words, not a mark."""
    ax = _get_axes(ax)
    if (first := estimates[0]).reliable:
        ax.axvspan(first.low, first.high, color="C0", alpha=0.12, linewidth=0)
    for row, estimate in enumerate(estimates):
        if estimate.reliable:
            errors = [[estimate.value - estimate.low], [estimate.high - estimate.value]]
            agrees = estimate.overlaps(first)
            ax.errorbar(estimate.value, row, xerr=errors, fmt="o" if agrees else "X", color="C0" if agrees else "C3")
        else:
            label = "does not apply" if math.isnan(estimate.value) else "not reliable"
            ax.text(0.02, row, label, transform=ax.get_yaxis_transform(), va="center", color=_GREY, style="italic")
    ax.set_yticks(range(len(estimates)), [estimate.estimator for estimate in estimates])
    ax.set(ylim=(len(estimates) - 0.5, -0.5), xlabel="mean return of one episode")
    ax.locator_params(axis="x", nbins=5)
    ax.grid(axis="x", alpha=0.25)
    if not any(estimate.reliable for estimate in estimates):
        ax.set_xticks([])
    return ax


def plot_weight_decay(effective_sample_sizes: Mapping[str, np.ndarray], ax: Axes | None = None) -> Axes:
    """For each named policy, the effective sample size after 0, 1, 2... steps."""
    ax = _get_axes(ax)
    for name, curve in effective_sample_sizes.items():
        ax.plot(curve, label=_format_label(name))
    # Weights often collapse in the first few of hundreds of steps, and a plain log scale cannot show 0.
    ax.set_yscale("symlog", linthresh=1, linscale=0.3)
    if max(map(len, effective_sample_sizes.values())) > _LINEAR_STEPS:
        ax.set_xscale("symlog", linthresh=1, linscale=0.3)
    else:
        ax.locator_params(axis="x", integer=True)
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    most = max(curve.max() for curve in effective_sample_sizes.values())
    ax.set(xlabel="steps into the episode", ylabel="effective sample size", xlim=(0, None), ylim=(-0.1, 3 * most))
    ax.grid(alpha=0.25)
    return _add_legend_above(ax)


def plot_off_data(estimates: Sequence[Estimate], ax: Axes | None = None) -> Axes:
    """From a model's estimates: the share of each policy's episodes that leave the region that the dataset covers."""
    ax = _get_axes(ax)
    positions = _assign_positions(estimates, ax)
    x, shares = [positions[row.policy] for row in estimates], [row.diagnostics["off_data_share"] for row in estimates]
    ax.vlines(x, 0, shares)
    ax.plot(x, shares, "o", clip_on=False)
    ax.set(ylabel="episodes that leave the data", ylim=(0, min(max(1.1 * max(shares), 0.25), 1)))
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.grid(alpha=0.25)
    return ax


def plot_model_error(estimates: Sequence[Estimate], ax: Axes | None = None) -> Axes:
    """From a model's estimates: its error on held-out steps for each policy, with two standard errors."""
    ax = _get_axes(ax)
    positions = _assign_positions(estimates, ax)
    error, noise = ([row.diagnostics[name] for row in estimates] for name in ("correction", "transition_error"))
    ax.axhline(0, color=_GREY, linewidth=1)
    ax.errorbar([positions[row.policy] for row in estimates], error, 2 * np.array(noise), fmt="o", capsize=3)
    ax.set_ylabel("real minus predicted return")
    ax.grid(alpha=0.25)
    return ax


def plot_backtest(stages: Sequence[BacktestStage], ax: Axes | None = None) -> Axes:
    """The behavior policy's logged and simulated mean return in each stage, with two standard errors of their gap."""
    ax, x = _get_axes(ax), np.arange(len(stages)) + 1
    logged, simulated, errors = np.array([(s.logged_value, s.simulated_value, s.standard_error) for s in stages]).T
    ax.errorbar(x, logged, 2 * errors, fmt="s", color=_GREY, capsize=3, label="logged")
    ax.plot(x + 0.1, simulated, "o", label="simulated")
    ax.set(xlabel="stage of the dataset", ylabel="mean of one episode", xticks=x, xlim=(0.5, len(stages) + 0.6))
    ax.grid(alpha=0.25)
    return _add_legend_above(ax)


def plot_trajectories(trajectories: Mapping[str, Sequence[np.ndarray]], ax: Axes | None = None) -> Axes:
    """For each name, the running sums of a few episodes' rewards."""
    ax = _get_axes(ax)
    for color, (name, episodes) in zip(("C0", _GREY), trajectories.items(), strict=False):
        for index, rewards in enumerate(episodes):
            label = None if index else _format_label(name)
            ax.plot(np.append(0, np.cumsum(rewards)), color=color, alpha=0.7, linewidth=1, label=label)
    ax.set(xlabel="step", ylabel="sum so far")
    ax.grid(alpha=0.25)
    return _add_legend_above(ax)


def plot_returns(distributions: Mapping[str, ReturnDistribution], ax: Axes | None = None) -> Axes:
    """Histograms of one episode's return, side by side. The outer bins also hold the far tails."""
    ax, parts = _get_axes(ax), distributions.values()
    low, high = min(part.quantile(_TAIL) for part in parts), max(part.quantile(1 - _TAIL) for part in parts)
    ax.hist(
        [part.returns.clip(low, high) for part in parts],
        bins=_BINS,
        weights=[part.weights for part in parts],
        label=[_format_label(name) for name in distributions],
    )
    ax.set(xlabel="return of one episode", ylabel="share of episodes")
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.grid(axis="y", alpha=0.25)
    return _add_legend_above(ax)


def save_figure(ax: Axes, path: Path) -> Path:
    """Write the axes' figure to an image, and close it."""
    figure = ax.get_figure(root=True)
    assert figure is not None
    try:
        figure.savefig(path, dpi=130)
    except ValueError as error:
        raise InputError(f"The plot cannot be saved to {path}: {error}") from error
    finally:
        plt.close(figure)
    return path


def _draw_intervals(ax: Axes, x: Sequence[float], rows: Sequence[Estimate | Difference], **style: Any) -> None:
    value, low, high = np.array([(row.value, row.low, row.high) for row in rows]).T
    ax.errorbar(x, value, np.maximum([value - low, high - value], 0), fmt="o", capsize=3, **style)


def _mark_missing(ax: Axes, positions: Mapping[str, float], drawn: set[str]) -> None:
    """Label the policies without a number, at a height that implies none."""
    for name, position in positions.items():
        if name not in drawn:
            ax.update_datalim([(position, 0)], updatey=False)
            ax.text(
                position,
                0.5,
                "no estimate",
                transform=ax.get_xaxis_transform(),
                rotation=90,
                ha="center",
                va="center",
                color=_GREY,
                style="italic",
            )
    ax.autoscale_view()


def _get_axes(ax: Axes | None) -> Axes:
    return ax or plt.subplots(layout="constrained")[1]


def _assign_positions(estimates: Sequence[Estimate], ax: Axes) -> dict[str, float]:
    """Label the x axis, and give each policy's position on it: its training step, if every policy has its own."""
    steps = {estimate.policy: estimate.step for estimate in estimates}
    if None not in steps.values() and len(set(steps.values())) == len(steps) > 1:
        ax.set_xlabel("training step")
        ax.xaxis.set_major_formatter(EngFormatter(sep=""))
        return {name: float(step or 0) for name, step in steps.items()}
    labels = list(map(_format_label, steps))
    crowded = len(labels) * max(map(len, labels)) > _CHARACTERS_PER_INCH * _get_width_in_inches(ax)
    ax.set_xticks(
        range(len(labels)), labels, rotation=30 * crowded, ha="right" if crowded else "center", parse_math=False
    )
    ax.set_xlim(-0.5, len(steps) - 0.5)
    return {name: index for index, name in enumerate(steps)}


def _format_label(name: str) -> str:
    """A long name would crowd out the plot. Its end is kept, since that tells checkpoints apart."""
    name = "".join(character if character.isprintable() else "?" for character in name)
    name = name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}"
    return f" {name}" if name.startswith("_") else name  # legends skip labels that begin with an underscore


def _get_width_in_inches(ax: Axes) -> float:
    return ax.bbox.width / ax.figure.dpi


def _add_legend_above(ax: Axes) -> Axes:
    columns = 3 if _get_width_in_inches(ax) > 6 else 1
    legend = ax.legend(framealpha=0.9, loc="lower left", bbox_to_anchor=(0, 1), ncols=columns, borderaxespad=0.2)
    for text in legend.get_texts():
        text.set_parse_math(False)
    return ax
