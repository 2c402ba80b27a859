"""The JSON file format of an instance."""

import itertools
import json
from collections.abc import Sequence
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import Field

from mar_gym.common import limits
from mar_gym.common.atomic_output import write_output_file
from mar_gym.common.errors import InputError, format_suggestion
from mar_gym.common.file_io import read_json
from mar_gym.common.schema import NonNegativeFloat, NonNegativeInt, PositiveInt, Schema, TermName, validate_model
from mar_gym.problem.delays import Delays, validate_delays
from mar_gym.problem.instance import DELAY_TABLE, FRAME_DELAY_TABLE, Instance, MobilityView
from mar_gym.problem.migration_matrix import MigrationMatrix, validate_migration_matrix
from mar_gym.problem.network import Network
from mar_gym.problem.network_io import NetworkDocument, parse_network, serialize_network
from mar_gym.problem.objective import DEFAULT_DEADLINE_MS, CostTerm, Frame, Objective
from mar_gym.problem.requests import NONE, Mobility, Requests, check_index
from mar_gym.problem.sessions import Sessions
from mar_gym.problem.slot import MIGRATION_TERM


class RequestEntry(Schema):
    """The schema of one request in an instance file."""

    source: NonNegativeInt
    moves: list[tuple[NonNegativeInt, NonNegativeFloat]] = Field(default=[])
    compute_mcycles: NonNegativeFloat
    storage_mcycles: NonNegativeFloat
    objects: list[NonNegativeInt] = Field(default=[], max_length=limits.MAX_OBJECTS_PER_REQUEST)
    moved_to: NonNegativeInt | None = None
    slot: Annotated[NonNegativeInt, Field(lt=limits.MAX_SLOTS)] = 0
    session: NonNegativeInt | None = None
    deadline_ms: NonNegativeFloat | None = None
    type: str | None = None


type _TablesByView = dict[MobilityView, dict[str, list[Any]]]


class _MigrationEntry(Schema):
    ms: NonNegativeFloat = 0.0
    ms_per_mb: NonNegativeFloat = 0.0
    matrix_ms: list[list[float]] | None = None


class _TermEntry(Schema):
    weight: NonNegativeFloat
    values: _TablesByView


class _InstanceDocument(NetworkDocument):
    format: Literal["mar-gym-instance/1", "mar-gym-instance/2", "mar-gym-instance/3"]
    requests: list[RequestEntry] = Field(min_length=1, max_length=limits.MAX_EPISODE_REQUESTS)
    time_s: float | None = None
    delays: _TablesByView | None = None
    slots: Annotated[PositiveInt, Field(le=limits.MAX_SLOTS)] | None = None
    migration: _MigrationEntry = _MigrationEntry()
    outages: list[tuple[NonNegativeInt, NonNegativeInt]] = Field(default=[])
    late_penalty_ms: NonNegativeFloat = 0.0
    accuracy_ms: NonNegativeFloat = 0.0
    frames: tuple[Frame, ...] = Field(default=(), max_length=limits.MAX_FRAME_SIZES)
    frame_delays: _TablesByView | None = None
    costs: dict[TermName, _TermEntry] = Field(default={})
    types: tuple[str, ...] = Field(default=(), max_length=limits.MAX_REQUEST_TYPES)


def load_instance(path: str | PathLike[str]) -> Instance:
    """Read an instance file.

    Args:
        path: The path of the JSON file, which may be compressed with gzip.

    Raises:
        InputError: If the file cannot be read or is invalid. The message names the field.
    """
    return parse_instance(read_json(Path(path)), path)


def save_instance(instance: Instance, path: str | PathLike[str]) -> None:
    """Write an instance file, in the oldest format version that can represent the instance.

    Args:
        instance: The instance to write. A custom model is stored as a table of its values. A `Slot` is stored as a
            one-slot instance with the same costs, in which its migration is the term `slot_migration`.
        path: The path of the JSON file. A different file at this path moves to `previous/` in the same directory.

    Raises:
        InputError: If the instance is invalid or too large, or the file cannot be written.
    """
    write_output_file(Path(path), format_instance(instance.validate()))


def parse_instance(data: object, origin: object) -> Instance:
    """Build the instance of the JSON document `data`. An error message starts with `origin`."""
    document = validate_model(_InstanceDocument, data, origin)
    try:
        network = parse_network(document)
        objective = Objective(
            late_penalty_ms=document.late_penalty_ms,
            accuracy_ms=document.accuracy_ms,
            frames=document.frames,
            terms=tuple(CostTerm(name, term.weight) for name, term in document.costs.items()),
            migration_ms=document.migration.ms,
            migration_ms_per_mb=document.migration.ms_per_mb,
            migration_matrix=_parse_migration_matrix(document),
        )
        objective.check_frame_rate(network.frame_rate_hz)
        requests, sessions = parse_requests(document.requests, network, document.types), _parse_sessions(document)
        instance = Instance(network, requests, time_s=document.time_s, objective=objective, sessions=sessions)
        limits.check_limit("requests in one slot", instance.dimensions.max_slot_requests, limits.MAX_SLOT_REQUESTS)
        return replace(instance, explicit_tables=_parse_explicit_tables(document, instance.mobility_views))
    except InputError as error:
        raise InputError(f"{origin}: {error}") from None


def parse_requests(
    entries: list[RequestEntry],
    network: Network,
    type_names: tuple[str, ...] = (),
    deadline_ms: float = DEFAULT_DEADLINE_MS,
) -> Requests:
    """Validate `entries` against `network` and `type_names`, and return them as `Requests`.

    `deadline_ms` is the deadline of the entries that do not specify one.
    """
    objects = np.full((len(entries), max(1, *(len(entry.objects) for entry in entries))), NONE, np.int32)
    for row, entry in enumerate(entries):
        _check_request_entry(f"requests[{row}]", entry, network, type_names)
        distinct_objects = list(dict.fromkeys(entry.objects))
        objects[row, : len(distinct_objects)] = distinct_objects
    moved_to = [entry.moved_to for entry in entries]
    if None in moved_to and set(moved_to) != {None}:
        raise InputError(f"requests[{moved_to.index(None)}].moved_to is missing: set it for every request or for none")
    source = np.array([entry.source for entry in entries])
    moves = [(row, *move) for row, entry in enumerate(entries) for move in entry.moves]
    move_rows, ends, probabilities = np.reshape(moves, (-1, 3)).T
    return Requests(
        Mobility.from_moves(source, network.topology.routers, move_rows.astype(int), ends.astype(int), probabilities),
        np.arange(len(entries)),
        np.array([entry.compute_mcycles for entry in entries]),
        np.array([entry.storage_mcycles for entry in entries]),
        objects,
        None if None in moved_to else np.array(moved_to),
        np.array([deadline_ms if entry.deadline_ms is None else entry.deadline_ms for entry in entries]),
        np.array([type_names.index(str(entry.type)) for entry in entries]) if type_names else None,
        type_names,
    )


def _check_request_entry(field: str, entry: RequestEntry, network: Network, type_names: tuple[str, ...]) -> None:
    router_count = network.topology.routers
    check_index(f"{field}.source", entry.source, router_count, "router")
    check_index(f"{field}.moved_to", entry.moved_to or 0, router_count, "router")
    for router, _ in entry.moves:
        check_index(f"{field}.moves", router, router_count, "router")
    if (total := sum(probability for _, probability in entry.moves)) > 1 + 1e-9:
        raise InputError(f"{field}.moves: the sum of the probabilities must be <= 1, got {total:.10g}")
    for index in entry.objects:
        check_index(f"{field}.objects", index, len(network.object_kb), "object")
    if (type_names or entry.type is not None) and entry.type not in type_names:
        hint = format_suggestion(str(entry.type), type_names) if type_names else "list the names under types"
        raise InputError(f"{field}.type: unknown request type {entry.type!r}: {hint}")


def _parse_migration_matrix(document: _InstanceDocument) -> MigrationMatrix | None:
    migration = document.migration
    if migration.matrix_ms is None:
        return None
    if migration.ms:
        raise InputError(
            f"migration.ms must be omitted with migration.matrix_ms, which replaces it, got {migration.ms}"
        )
    return validate_migration_matrix(migration.matrix_ms, len(document.edge_clouds), "migration.matrix_ms")


def _parse_sessions(document: _InstanceDocument) -> Sessions | None:
    slot = np.array([entry.slot for entry in document.requests])
    slot_count, edge_cloud_count = document.slots or int(slot.max()) + 1, len(document.edge_clouds)
    if slot_count <= slot.max():
        raise InputError(f"slots must be > {slot.max()}, because a request is in slot {slot.max()}, got {slot_count}")
    is_down = np.zeros((slot_count, edge_cloud_count), bool)
    for index, (outage_slot, ec) in enumerate(document.outages):
        check_index(f"outages[{index}]", ec, edge_cloud_count, "edge cloud")
        if outage_slot < slot_count:  # An outage after the last slot affects no request.
            is_down[outage_slot, ec] = True
    labels = [entry.session for entry in document.requests]
    if None in labels and slot_count > 1:
        raise InputError(
            f"requests[{labels.index(None)}].session is required with more than one slot, got slots={slot_count}"
        )
    users = np.array([-1 - row if label is None else label for row, label in enumerate(labels)])
    sessions = Sessions.from_episode(slot, users, slot_count, is_down[slot])
    if slot_count == 1 and is_down.any():
        raise InputError(f"outages require slots > 1, got {slot_count}: set the units of the edge cloud to 0 instead")
    return sessions if slot_count > 1 else None


def _parse_explicit_tables(
    document: _InstanceDocument, views: tuple[MobilityView, ...]
) -> dict[tuple[str, MobilityView], Delays]:
    if (document.frame_delays is None) == bool(document.frames and document.delays is not None):
        if document.frame_delays is None:
            raise InputError("frame_delays is required when both frames and delays are set")
        raise InputError("frame_delays must be omitted unless both frames and delays are set")
    fields = {DELAY_TABLE: ("delays", document.delays), FRAME_DELAY_TABLE: ("frame_delays", document.frame_delays)}
    fields |= {name: (f"costs.{name}.values", term.values) for name, term in document.costs.items()}
    request_count, frame_size_count = len(document.requests), max(len(document.frames), 1)
    tables = {}
    for (name, (field, values)), view in itertools.product(fields.items(), views):
        if values is not None:
            arrays = [values.get(view, {}).get(part) for part in Delays._fields]
            row_shape = (request_count,) if name == DELAY_TABLE else (request_count, frame_size_count)
            tables[name, view] = validate_delays(arrays, row_shape, len(document.edge_clouds), f"{field}.{view}")
    return tables


def format_instance(instance: Instance) -> str:
    """Return the JSON text of the validated `instance`. Raise `InputError` if it exceeds `MAX_FILE_BYTES`."""
    text = json.dumps(serialize_instance(instance)) + "\n"
    limits.check_limit("bytes in an instance file", len(text), limits.MAX_FILE_BYTES)
    return text


def serialize_instance(instance: Instance) -> dict[str, Any]:
    """Return the JSON document of the validated `instance`."""
    v2_fields, v2_columns = _serialize_v2_fields(instance), _serialize_v2_columns(instance)
    optional_fields = {"time_s": instance.time_s, "delays": _serialize_table(instance, DELAY_TABLE)}
    network, version = instance.network, 2 if v2_fields or v2_columns else 1
    has_matrix = instance.sessions is not None and instance.objective.migration_matrix is not None
    if network.frame_rate_hz or network.payload_kb or network.topology.link_mbps is not None or has_matrix:
        version = 3
    return {
        "format": f"mar-gym-instance/{version}",
        **serialize_network(network),
        **v2_fields,
        "requests": _serialize_requests(instance.requests, v2_columns),
        **{key: value for key, value in optional_fields.items() if value is not None},
    }


def _serialize_table(instance: Instance, name: str) -> _TablesByView | None:
    if name not in instance.table_names or instance.is_standard_table(name):
        return None
    tables = {view: instance.get_cost_table(name, view) for view in instance.mobility_views}
    if name == MIGRATION_TERM:  # It has one column for all frame sizes.
        size_count = max(len(instance.objective.frames), 1)
        rows = np.arange(len(instance.requests)).repeat(size_count)
        tables = {view: table.select_rows(rows).group_by_frame_size(size_count) for view, table in tables.items()}
    return {view: {part: array.tolist() for part, array in table._asdict().items()} for view, table in tables.items()}


def _get_stored_term_name(instance: Instance, name: str) -> str:
    """Return the name in a file of the term `name` of `instance`. `MIGRATION_TERM` is reserved, and gets a prefix."""
    if name == MIGRATION_TERM:
        while name in instance.table_names:
            name = f"slot_{name}"
    return name


def _serialize_v2_fields(instance: Instance) -> dict[str, object]:
    """Return the top-level fields of `instance` that require format version 2."""
    objective = instance.objective
    costs = {
        _get_stored_term_name(instance, term.name): {
            "weight": term.weight,
            "values": _serialize_table(instance, term.name),
        }
        for term in objective.terms
    }
    fields: dict[str, object] = {
        "late_penalty_ms": objective.late_penalty_ms,
        "accuracy_ms": objective.accuracy_ms,
        "frames": [frame.model_dump() for frame in objective.frames],
        "frame_delays": _serialize_table(instance, FRAME_DELAY_TABLE),
        "costs": costs,
        "types": instance.requests.type_names,
    }
    fields = {key: value for key, value in fields.items() if value}
    if (sessions := instance.sessions) is not None:
        starts = sessions.find_slot_starts()[:-1]
        outages = np.argwhere(sessions.down[starts]).tolist()
        fields["slots"] = sessions.slot_count
        matrix = objective.migration_matrix
        fixed_cost: dict[str, object] = {"matrix_ms": matrix} if matrix else {"ms": objective.migration_ms}
        fields["migration"] = fixed_cost | {"ms_per_mb": objective.migration_ms_per_mb}
        fields["outages"] = [[sessions.slot[starts[index]].item(), ec] for index, ec in outages]
    return fields


def _serialize_v2_columns(instance: Instance) -> dict[str, Sequence[object]]:
    """Return the per-request fields of `instance` that require format version 2, as columns."""
    requests = instance.requests
    columns: dict[str, Sequence[object]] = {}
    if instance.sessions is not None:
        columns |= {"slot": instance.sessions.slot.tolist(), "session": instance.sessions.session.tolist()}
    if (instance.deadline_ms != DEFAULT_DEADLINE_MS).any():
        columns["deadline_ms"] = instance.deadline_ms.tolist()
    if requests.request_type is not None:
        columns["type"] = [requests.type_names[index] for index in requests.request_type]
    return columns


def _serialize_requests(requests: Requests, v2_columns: dict[str, Sequence[object]]) -> list[dict[str, object]]:
    moves = requests.mobility.moves[requests.pattern]
    move_entries = list(zip(moves.indices.tolist(), moves.data.tolist(), strict=True))
    columns = {
        "source": requests.source.tolist(),
        "moves": [move_entries[start:end] for start, end in itertools.pairwise(moves.indptr)],
        "compute_mcycles": requests.compute_mcycles.tolist(),
        "storage_mcycles": requests.storage_mcycles.tolist(),
        "objects": [[index for index in row if index != NONE] for row in requests.objects.tolist()],
    }
    if requests.moved_to is not None:
        columns["moved_to"] = requests.moved_to.tolist()
    columns |= v2_columns
    return [{key: column[row] for key, column in columns.items()} for row in range(len(requests))]
