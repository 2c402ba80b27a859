"""Export of one row for each agent and request, as Parquet or CSV."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.benchmarks.evaluation.results import AgentResult
from mar_gym.benchmarks.reporting.tables import escape_csv_formula
from mar_gym.common.arrays import compute_segment_positions
from mar_gym.common.errors import InputError
from mar_gym.problem.action_encoding import decode_action
from mar_gym.simulator.record import TERM_PREFIX
from mar_gym.simulator.types import CLOUD, OUTCOMES

# These expressions replace integer codes by names, and the ECs of a request in the cloud by NULL.
_DECODED_COLUMNS = f"""
    CASE WHEN outcome != {CLOUD} THEN compute_ec END AS compute_ec,
    CASE WHEN outcome != {CLOUD} THEN storage_ec END AS storage_ec,
    ($outcomes)[outcome + 1] AS outcome"""


def write_request_rows(episodes: EpisodeSet, results: Sequence[AgentResult], path: Path) -> None:
    """Write a row for each of `results` and each request of `episodes`. The suffix of `path` selects the format."""
    import duckdb

    request_counts = results[0].record.request_counts
    escape = escape_csv_formula if path.suffix == ".csv" else str
    routers = [
        (chunk.instance.requests.source[chunk.rows], chunk.instance.requests.destination[chunk.rows])
        for chunk in episodes.iter_chunks()
    ]
    source, destination = np.concatenate(routers, axis=1)
    episode, request = np.arange(len(request_counts)).repeat(request_counts), compute_segment_positions(request_counts)
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        for index, result in enumerate(results):
            record = result.record
            compute_ec, storage_ec = decode_action(record.final_action, record.edge_cloud_counts.repeat(request_counts))
            columns = {"episode": episode, "request": request, "source": source, "destination": destination}
            columns |= {"final_action": record.final_action, "compute_ec": compute_ec, "storage_ec": storage_ec}
            columns |= {name: getattr(record, name) for name in ("outcome", "cost_ms", "delay_ms", "late")}
            columns |= {name.replace(TERM_PREFIX, "term_"): column for name, column in record.optional_columns.items()}
            database.register("record", {name: np.ascontiguousarray(column) for name, column in columns.items()})
            replacements, parameters = _DECODED_COLUMNS, {"agent": escape(result.name), "outcomes": list(OUTCOMES)}
            if record.type_names:
                replacements += ", ($types)[request_type + 1] AS request_type"
                parameters["types"] = [escape(name) for name in record.type_names]
            statement = "INSERT INTO requests" if index else "CREATE TABLE requests AS"
            database.execute(f"{statement} SELECT $agent AS agent, * REPLACE ({replacements}) FROM record", parameters)
        table = database.table("requests")
        write_table = table.write_csv if path.suffix == ".csv" else table.write_parquet
        try:
            write_table(str(path))
        except duckdb.IOException as error:
            raise InputError(f"cannot write {path.name}: {error}") from None
