"""Exact arithmetic for the recursions: SymPy's sparse polynomials with rational coefficients, in object arrays."""

from collections import defaultdict
from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np
import sympy

from sb3_ope.theory.mdp.arithmetic import Arithmetic

_RECIPROCAL_COUNT = 6  # enough for the distinct denominators of the MDPs in enumeration.py


class PolynomialArithmetic(Arithmetic):
    """Polynomials in the named symbols. Two expressions are equal only if they are equal for all values of those.

    Only factors such as p and 1 - p are divided out; any other denominator gets a symbol for its reciprocal. That can
    make a true identity fail but never a false one pass, and it avoids the slow greatest common divisors of fractions.
    """

    def __init__(self, names: Iterable[str]) -> None:
        names = list(names)
        self.ring, *symbols = sympy.ring([*names, *(f"reciprocal{i}" for i in range(_RECIPROCAL_COUNT))], sympy.QQ)
        self.symbols = dict(zip(names, symbols, strict=False))
        self._unused_symbols = iter(symbols[len(names) :])
        self._reciprocals: dict[Any, Any] = {}

    def to_array(self, values: Iterable[Any], *shape: int) -> np.ndarray:
        return np.fromiter(map(self.ring, values), object).reshape(shape or -1)

    def divide_polynomials(self, numerator: Any, denominator: Any) -> Any:
        if not numerator:
            return self.ring.zero
        numerator, denominator = self.ring(numerator), self.ring(denominator)
        if denominator.is_ground:
            return numerator.quo_ground(denominator.LC)
        constant, factors = sympy.factor_list(denominator.as_expr())
        for expression, power in factors:
            factor = self.ring(expression)
            for _ in range(power):
                quotient, remainder = numerator.div(factor) if len(expression.free_symbols) == 1 else (None, True)
                numerator = numerator * self._get_reciprocal(factor) if remainder else quotient
        return numerator.quo_ground(self.ring.domain.convert(constant))

    def substitute_symbols(self, polynomial: Any, symbols: Iterable[Any], values: Iterable[Any]) -> Any:
        """``polynomial.compose``, done once for each product of the symbols and not once for each term."""
        by_index = dict(zip(map(self.ring.index, symbols), values, strict=True))
        cofactors: dict[tuple[int, ...], dict] = defaultdict(dict)
        for powers, coefficient in polynomial.items():
            rest = tuple(0 if i in by_index else power for i, power in enumerate(powers))
            cofactors[tuple(powers[i] for i in by_index)][rest] = coefficient
        return sum(
            self.ring(terms)
            * prod(value**power for value, power in zip(by_index.values(), powers, strict=True) if power)
            for powers, terms in cofactors.items()
        )

    def build_matrix(
        self, values: np.ndarray, columns: np.ndarray, row_starts: np.ndarray, column_count: int
    ) -> np.ndarray:
        matrix = np.zeros((len(row_starts) - 1, column_count), object)
        np.add.at(matrix, (np.arange(len(matrix)).repeat(np.diff(row_starts)), columns), values)
        return matrix

    def multiply(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        return first * second

    def sum_products(self, first: np.ndarray, second: np.ndarray) -> Any:
        return (first * second).sum()

    def divide(self, numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
        return np.frompyfunc(self.divide_polynomials, 2, 1)(numerator, denominator)

    def detect_cancellation(self, variance: np.ndarray, second_moment: np.ndarray) -> np.ndarray:
        return np.zeros(variance.shape, bool)

    def remove_rounding_error(self, variance: np.ndarray, mean: np.ndarray) -> np.ndarray:
        return variance

    def _get_reciprocal(self, factor: Any) -> Any:
        monic = factor.monic()
        if monic not in self._reciprocals:
            self._reciprocals[monic] = next(self._unused_symbols)
        return self._reciprocals[monic].quo_ground(factor.LC)
