"""The `Slot` type, a single-slot `Instance` that a controller receives, and the splitting of episodes into slots."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import override

import numpy as np

from mar_gym.common.arrays import Array, make_read_only, make_read_only_views
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.problem.action_encoding import get_null_action
from mar_gym.problem.costs import Costs
from mar_gym.problem.delays import Delays
from mar_gym.problem.instance import Instance, MobilityView
from mar_gym.problem.objective import CostTerm
from mar_gym.problem.requests import NONE
from mar_gym.problem.service_times import ServiceTimes
from mar_gym.problem.sessions import Migration

MIGRATION_TERM = "migration"
_VIEWS: tuple[MobilityView, ...] = "expected", "static"


@dataclass(frozen=True, eq=False, kw_only=True)
class Slot(Instance):
    """A one-slot `Instance` in which migration is a named cost term, and an edge cloud that is down has no units.

    All of its arrays are read-only. To change the costs, use `weighted`, or the `extra_costs_ms` of `solve`.

    Attributes:
        current: [R] each session's action in the previous slot, or M² + 1 for a new session.
        session: [R] each session's number, which is the same in all of its slots.
        age: [R] the number of earlier slots of each session.
        slots_left: The number of slots until the end of the episode, including this one.
    """

    current: Array
    session: Array
    age: Array
    slots_left: int

    def __post_init__(self) -> None:
        make_read_only((self.current, self.session, self.age, *self.explicit_tables.values()))
        object.__setattr__(self, "requests", self.requests.to_read_only())

    def __setstate__(self, state: dict[str, object]) -> None:
        """Restore the fields in `state` after unpickling or copying, which may have made their arrays writable."""
        vars(self).update({field.name: state[field.name] for field in fields(self)})
        self.__post_init__()

    @classmethod
    def from_instance(cls, instance: Instance, current: Array, session: Array, age: Array, slots_left: int) -> Slot:
        """Extend the one-slot `instance` with the attributes `current`, `session`, `age` and `slots_left`."""
        migration = instance.migration_costs.compute_cost_parts(current).group_by_frame_size(1)
        objective = replace(instance.objective, terms=(*instance.objective.terms, CostTerm(MIGRATION_TERM, 1.0)))
        tables = {(name, view): table for (name, view), table in instance.explicit_tables.items() if view in _VIEWS}
        return cls(
            instance.network,
            instance.requests.to_standalone(),
            instance.delay_model,
            tables | {(MIGRATION_TERM, view): migration for view in _VIEWS},
            objective=objective,
            current=current,
            session=session,
            age=age,
            slots_left=slots_left,
        )

    @cached_property
    @override
    def delays(self) -> Delays:
        return make_read_only_views(self._writable.delays)

    @cached_property
    @override
    def costs(self) -> Costs:
        """The `Costs` of `requests` under `objective`, in expectation over user mobility and including migration."""
        return make_read_only_views(self._writable.costs)

    @cached_property
    @override
    def service_times(self) -> ServiceTimes:
        return make_read_only_views(self._writable.service_times)

    @cached_property
    @override
    def migration_costs(self) -> Migration:
        return make_read_only_views(self._writable.migration_costs)

    @property
    @override
    def deadline_ms(self) -> Array:
        return make_read_only(super().deadline_ms)

    @override
    def get_cost_table(self, name: str, view: MobilityView = "expected") -> Delays:
        return make_read_only_views(self._writable.get_cost_table(name, view))

    @override
    def to_writable(self) -> Instance:
        tables = {key: table.to_writable() for key, table in self.explicit_tables.items()}
        return Instance(self.network, self.requests.to_writable(), self.delay_model, tables, objective=self.objective)

    @cached_property
    def _writable(self) -> Instance:
        """The copy on which the kernels compute the derived arrays."""
        return self.to_writable()

    def weighted(self, **weights: float) -> Slot:
        """Return the slot with new `weights` on its named terms, as in `slot.weighted(migration=0.5)`."""
        term_names = [term.name for term in self.objective.terms]
        for name, weight in weights.items():
            if name not in term_names:
                raise InputError(f"weighted: unknown term {name!r}: {format_suggestion(name, term_names)}")
            if not 0 <= weight < np.inf:
                raise InputError(f"weighted: {name} must be finite and >= 0, got {weight}")
        terms = tuple(replace(term, weight=weights.get(term.name, term.weight)) for term in self.objective.terms)
        return replace(self, objective=replace(self.objective, terms=terms))

    def migration_ms(self, classes: Array) -> Array:
        """Return the [R] migration cost of each request under the [R] actions `classes`."""
        parts = self.explicit_tables[MIGRATION_TERM, "expected"].to_writable()
        return Costs.from_delays(parts.select_frame_size(0)).evaluate_actions(classes)


class SlotSplitter:
    """A splitter of `episode` into slots. Each slot is a copy, so a controller cannot access later requests."""

    def __init__(self, episode: Instance) -> None:
        self._episode = episode
        self._starts = episode.sessions.find_slot_starts().tolist() if episode.sessions else [0, len(episode.requests)]
        # Evaluating the models once for the episode is faster than once for each slot.
        self._tables = {
            (name, view): episode.get_cost_table(name, view) for name in episode.table_names for view in _VIEWS
        }

    def __iter__(self) -> Iterator[slice]:
        return itertools.starmap(slice, itertools.pairwise(self._starts))

    def build_slot(self, rows: slice, previous_actions: Array) -> Slot:
        """Return the slot that consists of `rows`. `previous_actions` are the final actions of the previous slot."""
        episode, network, indices = self._episode, self._episode.network, np.arange(rows.start, rows.stop)
        current = np.full(len(indices), get_null_action(network.edge_clouds))
        session, age, slots_left = np.arange(len(indices)), np.zeros(len(indices), int), 1
        if (sessions := episode.sessions) is not None:
            network, previous = network.disable_edge_clouds(sessions.down[rows.start]), sessions.previous[rows]
            current[previous != NONE] = previous_actions[previous[previous != NONE]]
            session, age = sessions.session[indices], sessions.age[indices]
            slots_left = int(sessions.slots_left[rows.start])
        tables = {key: Delays(*map(np.copy, table.select_rows(rows))) for key, table in self._tables.items()}
        instance = Instance(
            network, episode.requests.select_rows(indices), explicit_tables=tables, objective=episode.objective
        )
        return Slot.from_instance(instance, current, session, age, slots_left)
