"""Validation of a user's matrix of migration costs between the M + 1 locations, of which the last is the cloud."""

import numpy as np

from mar_gym.common import limits
from mar_gym.common.errors import InputError

type MigrationMatrix = tuple[tuple[float, ...], ...]  # immutable, since `Objective` is

_TOLERANCE_MS = 1e-9  # the resolution of migration costs


def validate_migration_matrix(values: object, edge_cloud_count: int, origin: str) -> MigrationMatrix:
    """Return `values` as the costs in ms of moving one function between the locations of `edge_cloud_count` ECs.

    The diagonal is set to 0. The message of an `InputError` starts with `origin`.
    """
    shape = edge_cloud_count + 1, edge_cloud_count + 1
    try:
        matrix = np.array(values, dtype=float)
    except TypeError, ValueError:
        raise InputError(f"{origin}: expected a matrix of numbers, got {values!r:.60}") from None
    if matrix.shape != shape:
        raise InputError(f"{origin}: the matrix must have the shape {shape}, with the cloud last, got {matrix.shape}")
    np.fill_diagonal(matrix, 0)
    if not (is_valid := (matrix >= 0) & (matrix <= limits.MAX_MAGNITUDE)).all():
        raise InputError(f"{origin}: costs must be in [0, {limits.MAX_MAGNITUDE:g}] ms, got {matrix[~is_valid][0]}")
    if len(asymmetric := np.argwhere(np.abs(matrix - matrix.T) > _TOLERANCE_MS)):
        a, b = asymmetric[0]
        raise InputError(
            f"{origin}: the solvers require a symmetric matrix, but moving from location {a} to {b} costs "
            f"{matrix[a, b]:.10g} ms, and moving back costs {matrix[b, a]:.10g} ms"
        )
    matrix = np.minimum(matrix, matrix.T)
    for via in range(len(matrix)):
        detour_ms = matrix[:, via, None] + matrix[via]
        if len(shortcuts := np.argwhere(matrix > detour_ms * (1 + 1e-15) + _TOLERANCE_MS / 10)):
            a, b = shortcuts[0]
            raise InputError(
                f"{origin}: the solvers require the triangle inequality, but moving from location {a} to {b} costs "
                f"{matrix[a, b]:.10g} ms, and moving there through location {via} costs {detour_ms[a, b]:.10g} ms"
            )
    return tuple(map(tuple, matrix.tolist()))
