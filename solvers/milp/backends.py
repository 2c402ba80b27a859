"""The MILP backends SciPy, CVXPY and highspy. Each returns its best solution, or None, and a lower bound."""

import math
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.solvers.milp.formulation import Milp

type BackendResult = tuple[Array | None, float]
type Backend = Callable[[Milp, float], BackendResult]

_MAX_NODES = 20_000  # for SciPy and CVXPY without a time limit


class _OptionNames(NamedTuple):
    """The option names that one CVXPY solver uses for the relative gap, the time limit and the node limit."""

    relative_gap: str
    time_limit: str
    node_limit: str | None
    group: str | None = None  # the keyword argument that contains the options, if they are nested


_CVXPY_OPTION_NAMES = {
    "HIGHS": _OptionNames("mip_rel_gap", "time_limit", "mip_max_nodes"),
    "SCIPY": _OptionNames("mip_rel_gap", "time_limit", None, "scipy_options"),
    "GUROBI": _OptionNames("MIPGap", "TimeLimit", "NodeLimit"),
    "SCIP": _OptionNames("limits/gap", "limits/time", "limits/nodes", "scip_params"),
    "CPLEX": _OptionNames("mip.tolerances.mipgap", "timelimit", "mip.limits.nodes", "cplex_params"),
    "MOSEK": _OptionNames("MSK_DPAR_MIO_TOL_REL_GAP", "MSK_DPAR_OPTIMIZER_MAX_TIME", None, "mosek_params"),
    "COPT": _OptionNames("RelGap", "TimeLimit", "NodeLimit"),
}

_HIGHS_OPTIONS = {
    "output_flag": False,
    "mip_rel_gap": 0.0,
    "mip_abs_gap": 1e-7,
    "mip_pscost_minreliable": 0,
    # The warm start is nearly optimal, so the primal heuristics would only cost time.
    "mip_heuristic_effort": 0.0,
    **{f"mip_heuristic_run_{name}": False for name in ("feasibility_jump", "rins", "rens", "root_reduced_cost")},
}


def solve_with_scipy(milp: Milp, time_limit_s: float, relaxed: bool = False) -> BackendResult:
    """Solve `milp`, or its LP relaxation if `relaxed`, with SciPy within `time_limit_s`, which may be infinite."""
    from scipy import optimize

    limit = {"node_limit": _MAX_NODES} if math.isinf(time_limit_s) else {"time_limit": time_limit_s}
    a_ub, b_ub = milp.build_inequalities()
    result = optimize.milp(
        milp.cost,
        integrality=np.arange(len(milp.cost)) < (0 if relaxed else milp.binary_variable_count),
        bounds=(0, milp.upper_bounds),
        constraints=[(milp.a_eq, milp.b_eq, milp.b_eq), (a_ub, -np.inf, b_ub)],
        options={"mip_rel_gap": 0.0, **limit},
    )
    return result.x, (result.fun if relaxed and result.success else result.get("mip_dual_bound")) or -math.inf


def solve_with_highs(milp: Milp, time_limit_s: float, max_nodes: int, warm_start: Array) -> BackendResult:
    """Solve `milp` with highspy, the only backend that accepts a `warm_start`.

    The solver stops after `time_limit_s` seconds, or after `max_nodes` nodes if `time_limit_s` is infinite.
    """
    import highspy

    highs = highspy.Highs()
    limit: dict[str, float] = {"mip_max_nodes": max_nodes} if math.isinf(time_limit_s) else {"time_limit": time_limit_s}
    for name, value in (_HIGHS_OPTIONS | limit).items():
        highs.setOptionValue(name, value)
    a_ub, b_ub = milp.build_inequalities()
    matrix, column_count = sparse.vstack([milp.a_eq, a_ub], format="csr"), len(milp.cost)
    columns = np.arange(column_count, dtype=np.int32)
    highs.addVars(column_count, np.zeros(column_count), milp.upper_bounds)
    highs.changeColsCost(column_count, columns, milp.cost)
    highs.changeColsIntegrality(column_count, columns, (columns < milp.binary_variable_count).astype(np.uint8))
    lower, upper = np.r_[milp.b_eq, np.full(len(b_ub), -np.inf)], np.r_[milp.b_eq, b_ub]
    highs.addRows(matrix.shape[0], lower, upper, matrix.nnz, matrix.indptr, matrix.indices, matrix.data)
    highs.setSolution(column_count, columns, warm_start)
    highs.run()
    status = highspy.HighsModelStatus
    if highs.getModelStatus() not in (status.kOptimal, status.kTimeLimit, status.kSolutionLimit):
        return None, -math.inf
    return np.array(highs.getSolution().col_value), highs.getInfo().mip_dual_bound


def make_cvxpy_backend(name: str) -> Backend:
    """Return the backend for the CVXPY solver `name`, which must be installed."""
    from cvxpy.reductions.solvers.defines import INSTALLED_MI_SOLVERS

    name = name.upper()
    if name not in INSTALLED_MI_SOLVERS:
        raise InputError(
            f"solver: CVXPY has no MILP solver {name} installed; choose from {', '.join(INSTALLED_MI_SOLVERS)}"
        )
    return partial(_solve_with_cvxpy, name)


def _solve_with_cvxpy(name: str, milp: Milp, time_limit_s: float) -> BackendResult:
    import cvxpy

    x = cvxpy.Variable(milp.binary_variable_count, boolean=True)
    if continuous_count := len(milp.cost) - milp.binary_variable_count:
        x = cvxpy.hstack([x, cvxpy.Variable(continuous_count, nonneg=True)])
    a_ub, b_ub = milp.build_inequalities()
    problem = cvxpy.Problem(cvxpy.Minimize(milp.cost @ x), [milp.a_eq @ x == milp.b_eq, a_ub @ x <= b_ub])
    start_time = time.monotonic()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Solution may be inaccurate")  # `Solution.status` reports this.
            problem.solve(solver=name, **_build_cvxpy_options(name, time_limit_s))
    except cvxpy.SolverError as error:
        # Some solvers raise if the time limit expires before their first solution. That is not a failure.
        if time.monotonic() - start_time < time_limit_s or not _can_solve_trivial_problem(name):
            raise InputError(f"solver cvxpy:{name} failed: {error}") from error
        return None, -math.inf
    # A solver whose gap cannot be set to zero may report a suboptimal solution as optimal.
    if problem.status == cvxpy.OPTIMAL and (name in _CVXPY_OPTION_NAMES or name == "GLPK_MI"):
        actions = milp.decode_solution(x.value)
        return x.value, float(milp.cost @ (x.value if actions is None else milp.encode_plan(actions)))
    return x.value, _get_dual_bound(problem.solver_stats.extra_stats)


def _can_solve_trivial_problem(name: str) -> bool:
    import cvxpy

    try:
        return bool(cvxpy.Problem(cvxpy.Minimize(cvxpy.Variable(boolean=True))).solve(solver=name) == 0)
    except cvxpy.SolverError:
        return False


def _get_dual_bound(stats: object) -> float:
    """Return the dual bound from the CVXPY `stats` of HiGHS, SciPy, SCIP or Gurobi."""
    if not isinstance(stats, dict):
        return float(getattr(stats, "mip_dual_bound", getattr(stats, "ObjBound", -math.inf)))
    return float(stats["model"].getDualbound() if "model" in stats else stats.get("mip_dual_bound") or -math.inf)


def _build_cvxpy_options(name: str, time_limit_s: float) -> dict[str, Any]:
    names = _CVXPY_OPTION_NAMES.get(name)
    if names is None:
        if math.isfinite(time_limit_s):
            raise InputError(
                f"a time limit requires one of the CVXPY solvers {', '.join(_CVXPY_OPTION_NAMES)}, got {name}"
            )
        return {}
    options = {names.relative_gap: 0.0}
    if math.isfinite(time_limit_s):
        options[names.time_limit] = time_limit_s
    elif names.node_limit:
        options[names.node_limit] = _MAX_NODES
    return {names.group: options} if names.group else options
