"""Construction of the users, the workload, the objective and the episode samplers of a scenario."""

import math
from collections.abc import Callable

import numpy as np

from mar_gym.common import limits
from mar_gym.common.arrays import Array
from mar_gym.common.errors import InputError
from mar_gym.common.serialization import compute_digest
from mar_gym.common.user_code import UserCode, call_user_function
from mar_gym.generators.demand import Demand, OutageRates, RequestTypes
from mar_gym.generators.random_walk import RandomWalkUsers, Surges
from mar_gym.generators.rng import SPLITS, Categorical, Split
from mar_gym.generators.sampler import Provenance, Sampler
from mar_gym.generators.users import UserGenerator
from mar_gym.generators.workload import Workload
from mar_gym.problem.delays import DelayModel, UserModel, standard_delays
from mar_gym.problem.migration_matrix import MigrationMatrix, validate_migration_matrix
from mar_gym.problem.network import Network, Topology
from mar_gym.problem.objective import CostTerm, Objective
from mar_gym.readers.raw_graph import NamedTopology
from mar_gym.readers.topology import TopologySource
from mar_gym.readers.trace import read_trace
from mar_gym.readers.trace_times import TimeSettings
from mar_gym.readers.users import UserCounts, read_user_counts
from mar_gym.scenarios.config import Scenario
from mar_gym.scenarios.loader import serialize_parameters
from mar_gym.scenarios.network_builder import find_router
from mar_gym.scenarios.trace_builder import Population, build_trace_population

_PURITY_CHECK_REQUESTS = 64


def build_population(scenario: Scenario, named_topology: NamedTopology) -> Population:
    """Build the user generators of `scenario` on `named_topology`, which replay a trace or perform a random walk."""
    topology = named_topology.topology
    if scenario.trace is not None:
        time_settings = TimeSettings(scenario.time_format, scenario.time_zone)
        trace = read_trace(scenario.trace, named_topology, scenario.get_columns("trace_columns"), time_settings)
        return build_trace_population(trace, topology, scenario)
    users = UserCounts(np.ones(topology.routers))
    if scenario.users is not None:
        users = read_user_counts(scenario.users, named_topology)
    source_weights = users.counts.copy()
    for router, weight in scenario.hot_spots.items():
        source_weights[find_router(named_topology, "hot_spots", router)] *= weight
    if not source_weights.any():
        raise InputError(f"scenario: hot_spots: at least one router must have a weight > 0, got {scenario.hot_spots}")
    generators = dict.fromkeys(SPLITS, _build_random_walk(scenario, topology, source_weights))
    return Population(generators, source_weights, users.notes, users.warnings, compute_digest(users.counts))


def build_samplers(
    scenario: Scenario, source: TopologySource, network: Network, population: Population
) -> dict[Split, Sampler]:
    """Build one `Sampler` for each split of `scenario`, which draws the users of `population` on `network`.

    `source` is the parsed topology from which `network` was built.
    """
    workload, objective = _build_workload(scenario, network), _build_objective(scenario, network)
    delay_model: DelayModel = standard_delays
    if scenario.delay_model is not None:
        delay_model = _load_user_model(scenario.delay_model, "delay_model")
    parameters = serialize_parameters(scenario.to_json())
    if objective.migration_matrix:
        parameters["migration_matrix"] = np.round(objective.migration_matrix, 9).tolist()
    input_digest = compute_digest(parameters, source.content_digest, population.content_digest)
    samplers = {}
    for split, users in population.users.items():
        demand = _build_demand(scenario, users, workload)
        provenance = Provenance(input_digest, source, population.coverage.get(split))
        samplers[split] = Sampler(network, demand, delay_model, objective, split, provenance)
    train_sampler = samplers["train"]
    request_count, label = train_sampler.mean_episode_requests, "scenario: with surges and daily_profile, the requests"
    limits.check_limit(f"{label} in a slot", request_count // scenario.slots, limits.MAX_SLOT_REQUESTS)
    limits.check_limit(f"{label} in an episode", request_count, limits.MAX_EPISODE_REQUESTS)
    for model in train_sampler.user_models:
        episodes = train_sampler.episodes(math.ceil(_PURITY_CHECK_REQUESTS / train_sampler.episode_requests))
        model.check_purity(network, episodes.instance.requests.select_rows(slice(_PURITY_CHECK_REQUESTS)))
    return samplers


def build_default_sampler(network: Network, request_count: int) -> Sampler:
    """Build a sampler of `request_count` requests without objects, for a `network` whose demand is unknown.

    The users and the workload are those of the preset `paper`.
    """
    scenario = Scenario.model_construct(requests=(request_count, request_count), objects_per_request=(0, 0))
    users = _build_random_walk(scenario, network.topology, np.ones(network.topology.routers))
    demand = _build_demand(scenario, users, _build_workload(scenario, network))
    return Sampler(network, demand, standard_delays, Objective(), "train")


def _build_demand(scenario: Scenario, users: UserGenerator, workload: Workload) -> Demand:
    types = RequestTypes(
        names=tuple(request_type.name for request_type in scenario.request_types),
        fractions=tuple(_get_request_type_fractions(scenario).tolist()),
        deadline_ms=tuple(_get_request_type_values(scenario, "deadline_ms").tolist()),
    )
    outages = OutageRates(float(scenario.failure_rate), 1 / scenario.repair_slots)
    return Demand(scenario.requests, users, workload, types, scenario.slots, outages)


def _build_random_walk(scenario: Scenario, topology: Topology, source_weights: Array) -> RandomWalkUsers:
    return RandomWalkUsers.from_topology(
        topology,
        source_weights,
        _get_request_type_fractions(scenario),
        _get_request_type_values(scenario, "mobility"),
        _get_request_type_values(scenario, "session_slots"),
        scenario.slots,
        scenario.prediction_error,
        Surges(float(scenario.surge_rate), scenario.surge_slots, float(scenario.surge_arrivals)),
        scenario.daily_profile,
    )


def _get_request_type_fractions(scenario: Scenario) -> Array:
    return np.array([request_type.share for request_type in scenario.request_types] or [1.0])


def _get_request_type_values(scenario: Scenario, field: str, dtype: type = float) -> Array:
    """Return the value of `field` for each request type, with the value in `scenario` as the default."""
    values = [getattr(request_type, field) for request_type in scenario.request_types] or [None]
    return np.array([getattr(scenario, field) if value is None else value for value in values], dtype)


def _build_workload(scenario: Scenario, network: Network) -> Workload:
    catalogue_size, object_counts = (
        len(network.object_kb),
        _get_request_type_values(scenario, "objects_per_request", np.int64),
    )
    if object_counts.max() > catalogue_size:
        raise InputError(
            f"scenario: objects_per_request must be <= the number of objects ({catalogue_size}), "
            f"got {object_counts.max()}"
        )
    popularity = np.arange(1.0, catalogue_size + 1) ** -scenario.zipf
    return Workload(
        _get_request_type_values(scenario, "compute_mcycles"),
        _get_request_type_values(scenario, "storage_mcycles"),
        scenario.storage_mcycles_per_mb / 1000,
        object_counts,
        network.object_kb.copy(),
        popularity,
        Categorical.from_weights(popularity),
    )


def _build_objective(scenario: Scenario, network: Network) -> Objective:
    terms = tuple(
        CostTerm(name, cost.weight, _load_user_model(cost.model, f"costs.{name}"))
        for name, cost in scenario.costs.items()
    )
    return Objective(
        scenario.deadline_ms,
        scenario.late_penalty_ms,
        scenario.accuracy_ms,
        scenario.frames,
        terms,
        scenario.migration_ms,
        scenario.migration_ms_per_mb,
        scenario.migration_model and _evaluate_migration_model(scenario.migration_model, network),
    )


def _evaluate_migration_model(model: str | Callable[[Network], object], network: Network) -> MigrationMatrix:
    values = call_user_function(
        UserCode.from_reference(model) if isinstance(model, str) else model, "migration_model", network
    )
    return validate_migration_matrix(values, network.edge_clouds, "migration_model")


def _load_user_model(model: str | DelayModel, field: str) -> UserModel:
    return UserModel(UserCode.from_reference(model) if isinstance(model, str) else model, field)
