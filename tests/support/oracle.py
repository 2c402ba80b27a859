"""A slow reference implementation of the model, which works directly on the JSON document of an instance."""

import functools
import itertools
import json
import random
from pathlib import Path

import numpy as np

from mar_gym.problem.instance_io import parse_instance

KNOWN_ANSWERS_DIRECTORY = Path(__file__).parents[1] / "known-answers"
ANSWERS = json.loads((KNOWN_ANSWERS_DIRECTORY / "answers.json").read_text())
COST_ANSWERS = json.loads((KNOWN_ANSWERS_DIRECTORY / "with-costs.json").read_text())  # With slots, deadlines or frames.
QUEUEING_ANSWERS = json.loads((KNOWN_ANSWERS_DIRECTORY / "queueing.json").read_text())


def get_known_instance_path(name):
    """Return the path of the instance file for the entry `name` of one of the tables of answers."""
    directory = "instances" if name in ANSWERS else "with-costs" if name in COST_ANSWERS else "queueing"
    return KNOWN_ANSWERS_DIRECTORY / directory / f"{name}.json"


def generate_instance_document(seed, max_requests=12, max_ecs=4):
    """Generate a small instance document with at most `max_requests` requests and `max_ecs` ECs from `seed`.

    It covers edge cases: ties, ECs without units, shared routers, odd unit counts, binding caches and a cheap cloud.
    """
    rng = random.Random(seed)
    router_count, object_count, has_ties = rng.randint(1, 7), rng.randint(0, 7), rng.random() < 0.5

    def draw_positive_float(maximum):
        return rng.randint(1, 2) * maximum / 2 if has_ties else round(rng.uniform(0.1, maximum), 3)

    def draw_request():
        targets = rng.sample(range(router_count), rng.randint(0, min(router_count, 3)))
        return {
            "source": rng.randrange(router_count),
            "moves": [[router, rng.choice([0.1, 0.25, 1 / 3])] for router in targets],
            "compute_mcycles": draw_positive_float(40),
            "storage_mcycles": draw_positive_float(8),
            "objects": rng.sample(range(object_count), rng.randint(0, min(object_count, 3))),
        }

    links = [[router, rng.randrange(router), draw_positive_float(4)] for router in range(1, router_count)]
    for _ in range(2):
        links.append(
            [rng.randrange(router_count), rng.randrange(router_count), rng.choice([0, draw_positive_float(4)])]
        )
    ec_count, request_count = rng.randint(1, max_ecs), rng.randint(1, max_requests)
    cache_sizes_mb = rng.choice([[1000], [0, 1, 2, 3, 4.5]])
    return {
        "format": "mar-gym-instance/1",
        "routers": router_count,
        "links": links,
        "edge_clouds": [
            {
                "router": rng.randrange(router_count),
                "units": rng.randint(0, 2 + 4 * request_count // ec_count),
                "compute_ghz": 0.5 + draw_positive_float(1),
                "storage_ghz": 0.5 + draw_positive_float(1),
                "cache_mb": rng.choice(cache_sizes_mb),
            }
            for _ in range(ec_count)
        ],
        "cloud": {"gateway": rng.randrange(router_count), "penalty_ms": rng.choice([10, 50]), "ghz": 2.5},
        "backups": rng.randint(0, 3),
        "objects_mb": [draw_positive_float(2) for _ in range(object_count)],
        "requests": [draw_request() for _ in range(request_count)],
    }


def generate_instance(seed, **sizes):
    """Return the instance of `generate_instance_document(seed, **sizes)`."""
    return parse_instance(generate_instance_document(seed, **sizes), "test")


def generate_cost_document(seed, max_slots=4, max_requests=4, max_ecs=3):
    """Extend `generate_instance_document` at random with slots, outages, deadlines, frame sizes and a cost term.

    The document of `seed` has at most `max_slots` slots, `max_requests` requests in a slot and `max_ecs` ECs.
    """
    document, rng = generate_instance_document(seed, max_requests * max_slots, max_ecs), random.Random(-seed)
    slot_count, ec_count, requests = rng.randint(1, max_slots), len(document["edge_clouds"]), []
    for slot in range(slot_count):
        sessions = sorted(rng.sample(range(max_requests), rng.randint(slot == 0, max_requests)))
        requests += [rng.choice(document["requests"]) | {"slot": slot, "session": session} for session in sessions]
    for ec in document["edge_clouds"]:
        ec["units"] = rng.randint(0, 4)
    document |= {"format": "mar-gym-instance/2", "requests": requests, "slots": slot_count}
    document["migration"] = {"ms": rng.choice([0, 2, 9]), "ms_per_mb": rng.choice([0, 0.5, 3])}
    document["outages"] = [[slot, ec] for slot in range(1, slot_count) for ec in range(ec_count) if rng.random() < 0.15]
    if rng.random() < 0.6:
        document["late_penalty_ms"] = rng.choice([3, 20])
        for request in requests:
            request["deadline_ms"] = rng.choice([20, 30, 45])
    if rng.random() < 0.5:
        document["frames"] = [
            {
                "pixels": pixels,
                "work": rng.choice([0.5, 1, 1.5]),
                "upload_ms": rng.choice([0, 2]),
                "accuracy": rng.choice([0.6, 0.9]),
            }
            for pixels in (100, 200, 300)
        ]
        document["accuracy_ms"] = rng.choice([0, 50])
    if rng.random() < 0.4:
        generator, row_shape = np.random.default_rng(seed), (len(requests), len(document.get("frames", [1])))
        shapes = {
            "compute_ms": (*row_shape, ec_count),
            "between_ms": (ec_count, ec_count),
            "storage_ms": (*row_shape, ec_count),
            "cloud_ms": row_shape,
        }
        values = {part: generator.integers(8, size=shape).tolist() for part, shape in shapes.items()}
        document["costs"] = {"energy": {"weight": 0.5, "values": {"expected": values, "static": values}}}
    return document


class Oracle:
    """The single-slot reference model of the instance `document`, with delay as the only cost term."""

    def __init__(self, document):
        self.document, self.ecs, self.requests = document, document["edge_clouds"], document["requests"]
        self.edge_cloud_count = len(self.ecs)
        self.cloud_action = self.edge_cloud_count**2
        routers = range(document["routers"])
        self.path_ms = {(a, b): 0 if a == b else float("inf") for a in routers for b in routers}
        for a, b, link_ms in document["links"]:
            self.path_ms[a, b] = self.path_ms[b, a] = min(self.path_ms[a, b], link_ms)
        for via, a, b in itertools.product(routers, repeat=3):
            self.path_ms[a, b] = min(self.path_ms[a, b], self.path_ms[a, via] + self.path_ms[via, b])
        self.reset()

    def reset(self):
        """Free all units and empty all caches."""
        self.free_units = [ec["units"] for ec in self.ecs]
        self.cached_objects = [set() for _ in self.ecs]

    def compute_delay(self, request, action):
        """Return the expected delay of `request` under `action`, in ms."""
        source, cloud = request["source"], self.document["cloud"]
        compute_mcycles, storage_mcycles = request["compute_mcycles"], request["storage_mcycles"]

        def compute_return_delay_ms(router):
            moving_ms = sum(probability * self.path_ms[router, end] for end, probability in request["moves"])
            stay_probability = 1 - sum(probability for _, probability in request["moves"])
            return moving_ms + stay_probability * self.path_ms[router, source]

        if action == self.cloud_action:
            gateway, work_ms = cloud["gateway"], (compute_mcycles + storage_mcycles) / cloud["ghz"]
            return self.path_ms[source, gateway] + cloud["penalty_ms"] + work_ms + compute_return_delay_ms(gateway)
        compute, storage = (self.ecs[ec] for ec in divmod(action, self.edge_cloud_count))
        travel_ms = self.path_ms[source, compute["router"]] + self.path_ms[compute["router"], storage["router"]]
        compute_ms, storage_ms = compute_mcycles / compute["compute_ghz"], storage_mcycles / storage["storage_ghz"]
        return travel_ms + compute_ms + storage_ms + compute_return_delay_ms(storage["router"])

    def get_destination(self, request):
        """Return the most probable destination router of `request`.

        Ties are broken in favour of a router other than the source, then by the lowest index.
        """
        source = request["source"]
        probabilities = {source: 1 - sum(probability for _, probability in request["moves"])}
        for router, probability in request["moves"]:
            probabilities[router] = probabilities.get(router, 0) + probability
        return min(probabilities, key=lambda router: (-round(probabilities[router], 9), router == source, router))

    def sum_object_kb(self, objects):
        """Return the total size of `objects` in kB."""
        return sum(round(self.document["objects_mb"][index] * 1000) for index in objects)

    def list_candidate_ecs(self, ec):
        """Return the EC index `ec`, followed by the indices of its backup ECs in order of increasing delay."""
        router = self.ecs[ec]["router"]
        other_ecs = [other_ec for other_ec in range(self.edge_cloud_count) if other_ec != ec]
        other_ecs.sort(key=lambda other_ec: round(self.path_ms[router, self.ecs[other_ec]["router"]], 9))
        return [ec, *other_ecs[: self.document["backups"]]]

    def resolve_action(self, request, action):
        """Return the final action of `request`, after the feasibility check of `action`."""
        if action == self.cloud_action:
            return action
        compute_ecs, storage_ecs = map(self.list_candidate_ecs, divmod(action, self.edge_cloud_count))
        compute_ec = next((ec for ec in compute_ecs if self.free_units[ec] > 0), None)
        if compute_ec is None:
            return self.cloud_action
        for ec in storage_ecs:
            required_kb = self.sum_object_kb(self.cached_objects[ec] | set(request["objects"]))
            required_units = 2 if ec == compute_ec else 1
            if required_kb <= round(self.ecs[ec]["cache_mb"] * 1000) and required_units <= self.free_units[ec]:
                return compute_ec * self.edge_cloud_count + ec
        return self.cloud_action

    def compute_action_mask(self, request, allow_cloud):
        """Return the action mask of `request`, which includes the cloud action if `allow_cloud`."""
        mask = [self.resolve_action(request, action) == action for action in range(self.cloud_action + allow_cloud)]
        return mask if any(mask) else [True] * len(mask)

    def apply_action(self, request, action):
        """Allocate the resources for `request` under `action`, and return the final action."""
        final_action = self.resolve_action(request, action)
        if final_action != self.cloud_action:
            compute_ec, storage_ec = divmod(final_action, self.edge_cloud_count)
            self.free_units[compute_ec] -= 1
            self.free_units[storage_ec] -= 1
            self.cached_objects[storage_ec] |= set(request["objects"])
        return final_action

    def apply_plan(self, requests, plan):
        """Apply the actions of `plan` to `requests`, and return whether all of them are feasible."""
        return all(self.apply_action(request, action) == action for request, action in zip(requests, plan, strict=True))

    def compute_min_mean_delay(self, split=True):
        """Return the minimum mean delay over all plans. If `split` is false, compute and storage share an EC."""
        edge_actions = range(0, self.cloud_action, 1 if split else self.edge_cloud_count + 1)
        min_total_ms = float("inf")
        for plan in itertools.product([*edge_actions, self.cloud_action], repeat=len(self.requests)):
            self.reset()
            if self.apply_plan(self.requests, plan):
                min_total_ms = min(min_total_ms, sum(map(self.compute_delay, self.requests, plan, strict=True)))
        return min_total_ms / len(self.requests)


class CostOracle(Oracle):
    """The reference model with costs, slots and migration."""

    def __init__(self, document):
        super().__init__(document)
        self.evaluate_action = functools.cache(self.evaluate_action)

    def start_slot(self, slot):
        """Free all resources, and apply the outages of `slot`."""
        self.reset()
        for outage_slot, ec in self.document["outages"]:
            if outage_slot == slot:
                self.free_units[ec] = 0

    def evaluate_action(self, row, action):
        """Return (cost without migration, delay, frame index, energy) of `action` for the request at index `row`."""
        request, document, candidates = self.requests[row], self.document, []
        for size, frame in enumerate(document.get("frames") or [{"work": 1, "upload_ms": 0, "accuracy": 1}]):
            scaled_request = request | {"compute_mcycles": request["compute_mcycles"] * frame["work"]}
            delay_ms = self.compute_delay(scaled_request, action) + frame["upload_ms"]
            energy, weight = 0, 0
            if "costs" in document:
                term = document["costs"]["energy"]
                table, (i, j) = term["values"]["expected"], self.decode_action(action)
                energy, weight = table["cloud_ms"][row][size], term["weight"]
                if action != self.cloud_action:
                    energy = table["compute_ms"][row][size][i] + table["storage_ms"][row][size][j]
                    energy += table["between_ms"][i][j]
            is_late = round(delay_ms, 9) > request.get("deadline_ms", 50)
            late_ms = document.get("late_penalty_ms", 0) if is_late else 0
            inaccuracy_ms = document.get("accuracy_ms", 0) * (1 - frame["accuracy"])
            candidates.append((delay_ms + late_ms + inaccuracy_ms + weight * energy, delay_ms, size, energy))
        return min(candidates, key=lambda candidate: round(candidate[0], 9))

    def decode_action(self, action):
        """Return the compute and storage EC indices of `action`. The cloud has the index `edge_cloud_count`."""
        if action == self.cloud_action:
            return self.edge_cloud_count, self.edge_cloud_count
        return divmod(action, self.edge_cloud_count)

    def compute_migration_cost(self, row, current_action, action):
        """Return the cost in ms of migrating the request at index `row` from `current_action` to `action`.

        `current_action` is None for a new session, which has no migration cost.
        """
        if current_action is None:
            return 0
        routers = [ec["router"] for ec in self.ecs] + [self.document["cloud"]["gateway"]]
        prices = self.document["migration"]
        objects_ms = prices["ms_per_mb"] * self.sum_object_kb(self.requests[row]["objects"]) / 1000
        moves = zip(self.decode_action(current_action), self.decode_action(action), (0, objects_ms), strict=True)
        return sum(prices["ms"] + self.path_ms[routers[a], routers[b]] + data_ms for a, b, data_ms in moves if a != b)

    def group_rows_by_slot(self):
        """Return a (slot, request indices) pair for each non-empty slot."""
        groups = itertools.groupby(range(len(self.requests)), lambda row: self.requests[row]["slot"])
        return [(slot, list(rows)) for slot, rows in groups]

    def compute_plan_cost(self, rows, plan):
        """Return the total cost in ms of the requests `rows` of one slot under `plan`, without migration."""
        return sum(self.evaluate_action(row, action)[0] for row, action in zip(rows, plan, strict=True))

    def compute_min_mean_cost(self):
        """Return the minimum mean cost, by dynamic programming over all plans of all slots."""
        states, previous_slot = [({}, 0)], None  # Each is the action of each session, and the minimum total cost.
        for slot, rows in self.group_rows_by_slot():
            if previous_slot != slot - 1:  # An empty slot ends all sessions.
                states = [({}, min(total_ms for _, total_ms in states))]
            requests, actions = [self.requests[row] for row in rows], range(self.cloud_action + 1)
            sessions = [request["session"] for request in requests]
            next_states = []
            for plan in itertools.product(actions, repeat=len(rows)):
                self.start_slot(slot)
                if self.apply_plan(requests, plan):
                    slot_ms = self.compute_plan_cost(rows, plan)
                    steps = list(zip(rows, sessions, plan, strict=True))
                    arrival_ms = min(
                        total_ms + sum(self.compute_migration_cost(r, current_actions.get(s), a) for r, s, a in steps)
                        for current_actions, total_ms in states
                    )
                    next_states.append((dict(zip(sessions, plan, strict=True)), slot_ms + arrival_ms))
            states, previous_slot = next_states, slot
        return min(total_ms for _, total_ms in states) / len(self.requests)
