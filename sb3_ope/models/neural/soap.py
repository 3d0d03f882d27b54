"""The SOAP optimizer, for a stack of weight matrices."""

from collections.abc import Callable

import torch
from torch import Tensor

_BETA = 0.95  # both moment decays, as in Vyas et al.
# Heuristic: the eigenbases change quickly at first, and later refreshes cost more time than they save.
_INITIAL_STEPS, _INITIAL_REFRESH_INTERVAL, _REFRESH_INTERVAL = 100, 8, 32
_MAX_ROTATED_SIZE = 256  # a longer axis keeps the identity basis, since a rotation's cost is cubic in its length


class Soap:
    """Adam in the eigenbasis of each matrix's gradient covariances (Vyas et al. 2024, arXiv 2409.11321).

    With U the eigenvectors of E[G G^T] and V those of E[G^T G], the step is U Adam(U^T G V) V^T.

    :param weight: [member_count, input_width, output_width]; the members are independent.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.step_count = -1
        self.momentum, self.variance = torch.zeros_like(weight), torch.zeros_like(weight)
        # By axis: 1 for the inputs and 2 for the outputs.
        sizes = {axis: weight.shape[axis] for axis in (1, 2) if weight.shape[axis] <= _MAX_ROTATED_SIZE}
        self.covariances = {axis: weight.new_zeros(len(weight), size, size) for axis, size in sizes.items()}
        self.bases: dict[int, Tensor] = {}

    @torch.no_grad()
    def apply_gradient(self, gradient: Tensor, learning_rate: float) -> None:
        if self.step_count < _INITIAL_STEPS or self.step_count % 2:
            for axis, covariance in self.covariances.items():
                factor = gradient if axis == 1 else gradient.mT
                covariance.baddbmm_(factor, factor.mT, beta=_BETA, alpha=1 - _BETA)
        self.step_count += 1
        if self.step_count == 0:
            self.bases = {axis: _map_matrices(_compute_eigenvectors, x) for axis, x in self.covariances.items()}
            return
        interval = _INITIAL_REFRESH_INTERVAL if self.step_count < _INITIAL_STEPS else _REFRESH_INTERVAL
        if self.step_count % interval == 0:
            self._refresh_bases()
        rotated = _rotate_axes(gradient, self.bases)
        self.momentum.lerp_(rotated, 1 - _BETA)
        self.variance.lerp_(rotated.square_(), 1 - _BETA)
        update = (self.variance + 1e-24).rsqrt_().mul_(self.momentum)
        update = _rotate_axes(update, {axis: basis.mT for axis, basis in self.bases.items()})
        self.weight.add_(update, alpha=-learning_rate / (1 - _BETA**self.step_count) ** 0.5)

    def _refresh_bases(self) -> None:
        """Take one power iteration on each axis, and rotate the running moments into the new bases."""
        for axis, old_basis in self.bases.items():
            self.bases[axis] = _map_matrices(_orthonormalize_columns, self.covariances[axis] @ old_basis)
            change = old_basis.mT @ self.bases[axis]
            self.momentum = _rotate_axes(self.momentum, {axis: change})
            self.variance = _rotate_axes(self.variance, {axis: change.square()})


def _rotate_axes(matrices: Tensor, bases: dict[int, Tensor]) -> Tensor:
    for axis, basis in bases.items():
        matrices = basis.mT @ matrices if axis == 1 else matrices @ basis
    return matrices


def _map_matrices(function: Callable[[Tensor], Tensor], matrices: Tensor) -> Tensor:
    """On the CPU, where small factorizations are fastest, and unbatched: LAPACK's rounding depends on the index."""
    return torch.stack([function(matrix) for matrix in matrices.cpu()]).to(matrices.device)


def _compute_eigenvectors(matrix: Tensor) -> Tensor:
    return torch.linalg.eigh(matrix.double())[1].flip(-1).float()


def _orthonormalize_columns(matrix: Tensor) -> Tensor:
    return torch.linalg.qr(matrix)[0]
