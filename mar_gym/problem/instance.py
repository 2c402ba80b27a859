"""An instance of the problem: a network, the requests of one episode, and the objective."""

from collections.abc import Mapping
from dataclasses import astuple, dataclass, field, replace
from functools import cached_property
from typing import Literal

import numpy as np

from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.problem.costs import Costs
from mar_gym.problem.delays import DelayModel, Delays, UserModel, standard_delays
from mar_gym.problem.migration_matrix import validate_migration_matrix
from mar_gym.problem.network import Network
from mar_gym.problem.objective import Objective
from mar_gym.problem.requests import Requests
from mar_gym.problem.service_times import ServiceTimes
from mar_gym.problem.sessions import Migration, Sessions

# Users move with their probabilities ("expected"), not at all ("static"), or to `moved_to` ("realised").
type MobilityView = Literal["expected", "static", "realised"]

# The names of the built-in tables. Each cost term adds a table under the term's name.
DELAY_TABLE = "delays"  # The delays at the unscaled work.
FRAME_DELAY_TABLE = "delays by frame size"


@dataclass(frozen=True)
class ProblemDimensions:
    """The request, slot, session and type counts that, with the `Network`, determine the observation space."""

    max_slot_requests: int
    slot_count: int = 1
    max_sessions: int = 1  # The maximum number of sessions in an episode.
    type_count: int = 0
    has_costs: bool = False  # Whether a cost, excluding migration, differs from the delay.
    has_queueing: bool = False  # Whether a network has a frame rate.

    def compute_fieldwise_max(self, other: ProblemDimensions) -> ProblemDimensions:
        """Return the field-wise maximum of these dimensions and `other`."""
        return ProblemDimensions(*map(max, astuple(self), astuple(other), strict=True))


@dataclass(frozen=True, eq=False)
class Instance:
    """A network and the requests of one episode.

    Args:
        network: The network on which the requests are placed.
        requests: The R requests, in arrival order.
        delay_model: The function that computes the delays from the network and the requests.
        explicit_tables: Precomputed tables by name and mobility view, which replace the output of a model.
        time_s: The time in a trace at which these users were active, or None without a trace.
        objective: The cost terms that are minimised besides the delay.
        sessions: The slot and session of each request, or None if there is one slot.
    """

    network: Network
    requests: Requests
    delay_model: DelayModel = standard_delays
    explicit_tables: Mapping[tuple[str, MobilityView], Delays] = field(default_factory=dict)
    time_s: float | None = None
    objective: Objective = field(default_factory=Objective)
    sessions: Sessions | None = None

    @cached_property
    def delays(self) -> Delays:
        """The `Delays` of `requests` in expectation over user mobility, without a frame size's `work` factor."""
        return self._compute_table(DELAY_TABLE, "expected")

    @cached_property
    def costs(self) -> Costs:
        """The `Costs` of `requests` under `objective`, in expectation over user mobility and excluding migration."""
        if self.objective.is_delay_only:
            return Costs.from_delays(self.delays)
        terms = [self.get_cost_table(term.name) for term in self.objective.terms]
        return Costs.from_objective(self.objective, self.get_cost_table(FRAME_DELAY_TABLE), terms, self.deadline_ms)

    @cached_property
    def service_times(self) -> ServiceTimes:
        """The `ServiceTimes` of `requests` at the processors and links of `network`."""
        return ServiceTimes.from_requests(self.network, self.requests)

    @property
    def queueing(self) -> ServiceTimes | None:
        """`service_times` if `network.frame_rate_hz` is above 0, otherwise None. `costs` exclude the queueing delay."""
        return self.service_times if self.network.frame_rate_hz else None

    @cached_property
    def migration_costs(self) -> Migration:
        """The `Migration` costs of moving the functions of `requests` between locations, under `objective`."""
        return Migration.from_objective(self.network, self.objective, self.requests.objects)

    @property
    def deadline_ms(self) -> Array:
        """The [R] array `requests.deadline_ms`, or `objective.deadline_ms` for every request if that is None."""
        deadline_ms = self.requests.deadline_ms
        return np.full(len(self.requests), float(self.objective.deadline_ms)) if deadline_ms is None else deadline_ms

    @property
    def slot_count(self) -> int:
        """`sessions.slot_count`, which includes empty slots, or 1 if `sessions` is None."""
        return 1 if self.sessions is None else self.sessions.slot_count

    @property
    def episode_requests(self) -> int:
        """The total number of requests over all slots, `len(requests)`."""
        return len(self.requests)

    @property
    def mean_episode_requests(self) -> int:
        """`episode_requests`, since an instance is a source of one episode."""
        return self.episode_requests

    @property
    def max_request_objects(self) -> int:
        """The maximum number of objects per request, which is the column count of `requests.objects`."""
        return int(self.requests.objects.shape[1])

    @property
    def dimensions(self) -> ProblemDimensions:
        """The `ProblemDimensions` derived from `requests`, `sessions` and `objective`."""
        max_slot_requests, max_sessions = len(self.requests), 1
        if (sessions := self.sessions) is not None:
            max_slot_requests, max_sessions = int(np.bincount(sessions.slot).max()), int(sessions.session.max()) + 1
        type_count, has_costs = len(self.requests.type_names), not self.objective.is_delay_only
        return ProblemDimensions(
            max_slot_requests, self.slot_count, max_sessions, type_count, has_costs, self.network.frame_rate_hz > 0
        )

    @property
    def mobility_views(self) -> tuple[MobilityView, ...]:
        """The views for which `get_cost_table` is defined. "realised" requires `requests.moved_to`."""
        return ("expected", "static") if self.requests.moved_to is None else ("expected", "static", "realised")

    @property
    def table_names(self) -> list[str]:
        """`DELAY_TABLE`, `FRAME_DELAY_TABLE` if `objective.frames` is set, and the names of `objective.terms`."""
        delay_tables = [DELAY_TABLE, FRAME_DELAY_TABLE] if self.objective.frames else [DELAY_TABLE]
        return delay_tables + [term.name for term in self.objective.terms]

    def is_standard_table(self, name: str) -> bool:
        """Return whether `standard_delays` computes the table `name`, so that it need not be stored."""
        is_explicit = (name, "expected") in self.explicit_tables
        return name in (DELAY_TABLE, FRAME_DELAY_TABLE) and self.delay_model is standard_delays and not is_explicit

    def get_cost_table(self, name: str, view: MobilityView = "expected") -> Delays:
        """Return the delay or cost table `name` for the requests.

        Args:
            name: `DELAY_TABLE`, `FRAME_DELAY_TABLE` or the name of a cost term. All but `DELAY_TABLE` have
                arrays of the shape [R, F, …], for F frame sizes.
            view: The mobility model: "expected" (move probabilities), "static" (no moves) or "realised" (actual moves).
        """
        if name == FRAME_DELAY_TABLE and not self.objective.frames:
            return self.get_cost_table(DELAY_TABLE, view).group_by_frame_size(1)
        return self.delays if (name, view) == (DELAY_TABLE, "expected") else self._compute_table(name, view)

    def select_requests(self, rows: slice | Array) -> Instance:
        """Return the instance with only the requests that `rows` selects, and with recomputed session links."""
        subset = self.select_episode_rows(rows, self.time_s)
        return replace(subset, sessions=subset._relink_sessions(self.slot_count))

    def select_episode_rows(self, rows: slice | Array, time_s: float | None = None) -> Instance:
        """Return the requests that `rows` selects as an instance at `time_s`. `rows` must cover whole episodes."""
        tables = {key: table.select_rows(rows) for key, table in self.explicit_tables.items()}
        sessions = self.sessions and Sessions(*(column[rows] for column in self.sessions))
        requests = self.requests.select_rows(rows)
        return Instance(self.network, requests, self.delay_model, tables, time_s, self.objective, sessions)

    def to_stationary(self) -> Instance:
        """Return a copy with `requests.to_stationary()`, no `moved_to`, and the "static" view of `explicit_tables`."""
        tables = self.explicit_tables
        tables = {(name, view): tables[name, "static"] for name, view in tables if view != "realised"}
        return replace(self, requests=replace(self.requests.to_stationary(), moved_to=None), explicit_tables=tables)

    def to_writable(self) -> Instance:
        """Return this instance, or for a read-only `Slot`, a writable copy as a plain `Instance`.

        numba would compile each kernel a second time for read-only arrays.
        """
        return self

    def validate(self) -> Instance:
        """Validate the instance, and return a plain `Instance` with writable arrays in the kernels' dtypes and layout.

        Raises:
            InputError: If an array has a wrong shape or an invalid value, or the delay model is not a pure function.
        """
        network, sessions, model = self.network, self.sessions, self.delay_model
        requests = self.requests.validate(network.topology.routers, len(network.object_kb))
        self.objective.check_frame_rate(network.frame_rate_hz)
        if self.objective.migration_matrix is not None:
            validate_migration_matrix(
                self.objective.migration_matrix, network.edge_clouds, "objective.migration_matrix"
            )
        shape = len(requests), network.edge_clouds
        if sessions is not None and len(sessions.slot) != len(requests):
            raise InputError(f"sessions must have {shape[0]} rows, one for each request, got {len(sessions.slot)}")
        if sessions is not None and sessions.down.shape != shape:
            raise InputError(f"sessions.down must have the shape {shape}, got {sessions.down.shape}")
        for (name, _), table in self.explicit_tables.items():
            if (table_shape := (len(table.cloud_ms), len(table.between_ms))) != shape:
                raise InputError(f"the table {name!r} must be for (requests, edge clouds) = {shape}, got {table_shape}")
        if not (model is standard_delays or isinstance(model, UserModel)):
            model = UserModel(model)
            model.check_purity(network, requests)
        tables = {key: table.to_writable() for key, table in self.explicit_tables.items()}
        sessions = self._relink_sessions(self.slot_count)
        return Instance(network, requests, model, tables, self.time_s, self.objective, sessions)

    def _relink_sessions(self, slot_count: int) -> Sessions | None:
        sessions = self.sessions
        return sessions and Sessions.from_episode(sessions.slot, sessions.session, slot_count, sessions.down)

    def _compute_table(self, name: str, view: MobilityView) -> Delays:
        if (name, view) in self.explicit_tables:
            return self.explicit_tables[name, view]
        requests = self.requests
        if view != "expected":
            requests = requests.to_stationary() if view == "static" else requests.to_realised()
        if name == DELAY_TABLE:
            return self.delay_model(self.network, requests)
        model = {term.name: term.model for term in self.objective.terms}.get(name) or self.delay_model
        work_factors = np.array([frame.work for frame in self.objective.frames] or [1.0])
        table = model(self.network, requests.repeat_with_work_factors(work_factors))
        return table.group_by_frame_size(len(work_factors))
