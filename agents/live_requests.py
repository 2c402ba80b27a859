"""Validation of the requests passed to `Placer.place` and `Placer.decide`, and their conversion to an `Instance`."""

from collections.abc import Iterable, Mapping

from mar_gym.agents.base import Context
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.schema import validate_model
from mar_gym.problem.delays import standard_delays
from mar_gym.problem.instance import Instance
from mar_gym.problem.instance_io import RequestEntry, parse_requests
from mar_gym.problem.objective import Objective


class RequestParser:
    """Converts the arguments of `Placer.place` to an instance, with the network and the models of `context`."""

    def __init__(self, context: Context) -> None:
        sampler, topology = context.demand, context.network.topology
        self.objective = sampler.objective if sampler else Objective()
        self._network, self._delay_model = context.network, sampler.delay_model if sampler else standard_delays
        self._router_indices = {topology.get_router_name(router): router for router in range(topology.routers)}
        types = sampler.demand.types if sampler else None
        self._type_deadlines_ms = dict(zip(types.names, types.deadline_ms, strict=False)) if types else {}

    def parse_instance(self, requests: Iterable[Mapping[str, object]]) -> Instance:
        """Validate `requests`, and return them as a one-slot instance."""
        entries = [self._parse_request_entry(request) for request in requests]
        parsed = parse_requests(entries, self._network, tuple(self._type_deadlines_ms), self.objective.deadline_ms)
        return Instance(self._network, parsed, self._delay_model, objective=self.objective)

    def _parse_request_entry(self, request: Mapping[str, object]) -> RequestEntry:
        if not isinstance(request, Mapping):
            raise InputError(f"a request must be a mapping of the arguments of place, got {request!r:.60}")
        if names := sorted(request.keys() & {"slot", "session"}):
            raise InputError(f"request: {names[0]} is set by the placer: omit it")
        moves, objects = request.get("moves"), request.get("objects", ())
        moves = {} if moves is None or (isinstance(moves, list | tuple) and not moves) else moves
        if not isinstance(moves, Mapping):
            raise InputError(f"request: moves must map routers to probabilities, as in {{4: 0.8}}, got {moves!r:.60}")
        fields = {
            "deadline_ms": self._type_deadlines_ms.get(str(request.get("type"))),
            **request,
            "source": self._resolve_router_index(request.get("source")),
            "objects": list(objects) if isinstance(objects, Iterable) else objects,
            "moves": [(self._resolve_router_index(router), probability) for router, probability in moves.items()],
        }
        return validate_model(RequestEntry, fields, "request")

    def _resolve_router_index(self, router: object) -> object:
        if not isinstance(router, str):
            return router
        if router not in self._router_indices:
            raise InputError(f"request: unknown router {router!r}: {format_suggestion(router, self._router_indices)}")
        return self._router_indices[router]
