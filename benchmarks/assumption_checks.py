"""False alarms, power and speed of the assumption checks. The results are in docs/methods/assumptions.md.

python -m benchmarks.assumption_checks false-alarms [TRIALS]
python -m benchmarks.assumption_checks power [TRIALS]
python -m benchmarks.assumption_checks speed
python -m benchmarks.assumption_checks recordings DIRECTORY...
"""

import time
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import typer

import sb3_ope as ope
from sb3_ope.assumptions import find_violations
from sb3_ope.common.segments import argsort_chronologically
from tests.assumptions import scenarios

SEED = 2000  # the tests use seeds from 0
SHARES = (0.25, 0.5, 0.75, 1.0)

app = typer.Typer()


def list_alarms_while_growing(data: ope.Dataset) -> list[str]:
    """The kinds found when each share of the dataset has been recorded."""
    order = argsort_chronologically(data.segments)
    prefixes = [data.take(np.sort(order[: round(share * len(order))])) for share in SHARES]
    return sorted({violation.kind.name for prefix in prefixes for violation in find_violations(prefix)})


def iterate_generators(trials: int, scenario_index: int) -> Iterator[np.random.Generator]:
    return (np.random.default_rng([SEED, scenario_index, trial]) for trial in range(trials))


@app.command("false-alarms")
def count_false_alarms(trials: int = typer.Argument(25)) -> None:
    total = 0
    for index, (name, simulate) in enumerate(scenarios.CLEAN_SCENARIOS.items()):
        results = (list_alarms_while_growing(simulate(rng)) for rng in iterate_generators(trials, index))
        alarms = {trial: kinds for trial, kinds in enumerate(results) if kinds}
        total += len(alarms)
        print(f"{name}: {len(alarms)} of {trials}", alarms or "", flush=True)
    print(f"Total: {total} of {trials * len(scenarios.CLEAN_SCENARIOS)} datasets, each checked {len(SHARES)} times")


@app.command("power")
def measure_power(trials: int = typer.Argument(10)) -> None:
    for kind, group in scenarios.VIOLATING_SCENARIOS.items():
        for index, (name, simulate) in enumerate(group.items()):
            results = [find_violations(simulate(rng)) for rng in iterate_generators(trials, index)]
            count = sum(any(violation.kind is kind for violation in violations) for violations in results)
            print(f"{kind.name}, {name}: {count} of {trials}", flush=True)


@app.command("speed")
def measure_speed() -> None:
    rng = np.random.default_rng(SEED)
    for data in (
        scenarios.simulate_bandit(rng, 200),
        scenarios.simulate_mdp(rng),
        scenarios.simulate_pendulum(rng),
        scenarios.simulate_bandit(rng, 1_000_000),
        scenarios.simulate_contextual_bandit(rng, 1_000_000),
        scenarios.simulate_mdp(rng, 60_000, state_count=300),
        scenarios.simulate_pendulum(rng, 20_000, learning=True),
    ):
        start = time.process_time()
        find_violations(data)
        print(f"{data}, {data.observation_space}: {time.process_time() - start:.3f} CPU seconds")


@app.command("recordings")
def check_recordings(directories: list[Path]) -> None:
    """Clean recordings, as they are and as tables that do not say which policy acted or that it learned."""
    alarm_count = 0
    for directory in directories:
        data = ope.load(directory)
        segments = data.segments.copy()
        segments["learning"], segments["policy_fingerprint"] = False, 0
        alarms = [list_alarms_while_growing(variant) for variant in (data, replace(data, segments=segments))]
        alarm_count += any(alarms)
        print(directory, data, *filter(None, alarms), flush=True)
    print(f"Total: {alarm_count} of {len(directories)} recordings")


if __name__ == "__main__":
    app()
