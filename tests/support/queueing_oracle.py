"""A slow reference implementation of routes and queues, which works directly on the JSON document of an instance."""

import functools
import itertools
import random
from collections import Counter

from oracle import CostOracle, generate_cost_document


def generate_queueing_document(seed, **sizes):
    """Extend `generate_cost_document(seed, **sizes)` with a frame rate, payloads and bandwidths.

    It covers links without a bandwidth, parallel links, tied routes and overloaded resources.
    """
    document, rng = generate_cost_document(seed, **sizes), random.Random(f"queueing {seed}")
    if document.pop("frames", None):
        document.pop("costs", None)  # Its values are by frame size.
    document |= {"format": "mar-gym-instance/3", "late_penalty_ms": 0, "frame_rate_hz": rng.choice([3, 10, 30])}
    document["payload_kb"] = {name: rng.choice([0, 25, 100, 100]) for name in ("frame", "features", "result")}
    routers = range(document["routers"])
    document["links"] += [[rng.choice(routers), rng.choice(routers), rng.choice([0, 2, 2, 4])] for _ in range(4)]
    for link in document["links"]:
        link += rng.choice([[], [40], [100], [100], [400]])
    return document


def compute_wait_factor(utilization):
    """Return the waiting time per unit of service time at `utilization`."""
    return utilization / (1 - utilization) if utilization <= 0.9 else 9 + 100 * (utilization - 0.9)


class QueueingOracle(CostOracle):
    """The reference model with queues. A resource is an EC index, or the start and end router of a directed link."""

    def __init__(self, document):
        super().__init__(document | {"links": [link[:3] for link in document["links"]]})
        self.links = {}  # The delay in ns and the bandwidth, by start and end router.
        for a, b, link_ms, *mbps in document["links"]:
            if a != b and round(link_ms * 1e6) < self.links.get((a, b), [float("inf")])[0]:
                self.links[a, b] = self.links[b, a] = round(link_ms * 1e6), mbps[0] if mbps else None
        self.find_route = functools.cache(self.find_route)

    def find_route(self, start, target):
        """Return the directed links of the route from `start` to `target`, by enumerating all simple paths."""

        def iter_paths(path):
            if path[-1] == target:
                yield path
            else:
                for a, b in self.links:
                    if a == path[-1] and b not in path:
                        yield from iter_paths([*path, b])

        def get_rank(path):
            return sum(self.links[link][0] for link in itertools.pairwise(path)), len(path), path

        return list(itertools.pairwise(min(iter_paths([start]), key=get_rank)))

    def list_leg_loads(self, request, action):
        """Return the kB on each directed link with a bandwidth, for the frame, the features and the result."""
        routers = [ec["router"] for ec in self.ecs] + [self.document["cloud"]["gateway"]]
        (a, b), payload_kb = (routers[ec] for ec in self.decode_action(action)), self.document["payload_kb"]
        stay = request["source"], 1 - sum(probability for _, probability in request["moves"])
        result = [
            ((end, start), probability * payload_kb["result"])
            for router, probability in [*request["moves"], stay]
            for start, end in self.find_route(router, b)
        ]
        frame = [(link, payload_kb["frame"]) for link in self.find_route(request["source"], a)]
        features = [(link, payload_kb["features"]) for link in self.find_route(a, b)]
        return [[(link, kb) for link, kb in leg if kb > 0 and self.links[link][1]] for leg in (frame, features, result)]

    def compute_service_times(self, request, action):
        """Return the service time in ms of `request` under `action` at each resource."""
        service_ms = Counter()
        for link, kb in itertools.chain(*self.list_leg_loads(request, action)):
            service_ms[link] += 8 * kb / self.links[link][1]
        if action != self.cloud_action:
            i, j = self.decode_action(action)
            service_ms[i] += request["compute_mcycles"] / self.ecs[i]["compute_ghz"]
            service_ms[j] += request["storage_mcycles"] / self.ecs[j]["storage_ghz"]
        return service_ms

    def compute_transmission_ms(self, request, action):
        """Return the sum of the service times of `request` under `action` over the links."""
        return sum(ms for key, ms in self.compute_service_times(request, action).items() if isinstance(key, tuple))

    def compute_delay(self, request, action):
        """Return the delay of `request` under `action` on an idle network, in ms."""
        return super().compute_delay(request, action) + self.compute_transmission_ms(request, action)

    def compute_utilization(self, rows, actions):
        """Return the utilization of each resource when the requests `rows` take `actions`."""
        utilization = Counter()
        for row, action in zip(rows, actions, strict=True):
            for resource, ms in self.compute_service_times(self.requests[row], action).items():
                utilization[resource] += ms * self.document["frame_rate_hz"] / 1000
        return utilization

    def list_queueing_delays(self, rows, actions):
        """Return the queueing delay in ms of each of the requests `rows`, when they take `actions`."""
        utilization = self.compute_utilization(rows, actions)
        service_times = map(self.compute_service_times, (self.requests[row] for row in rows), actions, strict=True)
        return [sum(ms * compute_wait_factor(utilization[key]) for key, ms in times.items()) for times in service_times]

    def compute_plan_cost(self, rows, plan):
        """Return the total cost in ms of the requests `rows` of one slot under `plan`, without migration."""
        return super().compute_plan_cost(rows, plan) + sum(self.list_queueing_delays(rows, plan))
