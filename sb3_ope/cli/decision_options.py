"""The options that state a deployment decision."""

from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from sb3_ope.evaluation.constraint import Constraint

Signal = Annotated[str, typer.Option(help="What to sum over an episode: reward, or a recorded signal such as cost.")]
Constraints = Annotated[
    list[str] | None,
    typer.Option(
        "--constraint",
        metavar="LIMIT",
        help="A limit on a signal's mean, such as 'is_success>=0.9' or, with its range, 'cost<=0.2[0,1]'. Repeat it.",
    ),
]


def parse_constraints(texts: list[str] | None) -> "list[Constraint]":
    from sb3_ope.evaluation.constraint import Constraint

    return [Constraint.parse(text) for text in texts or []]
