"""Export of each agent's mean load on the edge clouds (ECs) and links of one network, as CSV."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mar_gym.agents.evaluation.episode_sets import EpisodeSet
from mar_gym.benchmarks.evaluation.results import AgentResult
from mar_gym.benchmarks.reporting.tables import format_csv
from mar_gym.common.arrays import Array
from mar_gym.common.atomic_output import write_file_atomically
from mar_gym.problem.action_encoding import decode_action
from mar_gym.simulator.types import CLOUD


def write_resource_rows(episodes: EpisodeSet, results: Sequence[AgentResult], directory: Path) -> None:
    """Write edge_clouds.csv into `directory`, and links.csv if links are queues. `episodes` must have one group.

    The files have a row for each of `results` and each EC or directed link, with means over all slots.
    """
    context, slot_count = episodes.groups[0].context, len(episodes)
    if context.dimensions.slot_count > 1:  # Stored instances can differ in their number of slots.
        slot_count = sum(instance.slot_count for chunk in episodes.iter_chunks() for instance in chunk)
    network, get_name = context.network, context.network.topology.get_router_name
    ec_header = ["agent", "edge_cloud", "router", "units", "mean_compute_units", "mean_storage_units"]
    ec_rows: list[Sequence[object]] = []
    link_rows: list[Sequence[object]] = []
    if network.frame_rate_hz:
        ec_header.append("mean_utilization")
        utilization = _sum_utilization_over_slots(episodes, results) / slot_count
    for index, result in enumerate(results):
        ec_indices = decode_action(result.record.final_action[result.record.outcome != CLOUD], network.edge_clouds)
        columns = [np.bincount(ec, minlength=network.edge_clouds) / slot_count for ec in ec_indices]
        if network.frame_rate_hz:
            processors, links = np.split(utilization[index], [network.edge_clouds])
            columns.append(processors)
            for routers, value in zip(network.routes.links, links, strict=True):
                link_rows.append((result.name, *map(get_name, routers), value))
        for ec, router in enumerate(network.ec_router):
            ec_rows.append((result.name, ec, get_name(router), network.units[ec], *(column[ec] for column in columns)))
    write_file_atomically(directory / "edge_clouds.csv", format_csv(ec_header, ec_rows))
    if link_rows:
        link_header = "agent", "from_router", "to_router", "mean_utilization"
        write_file_atomically(directory / "links.csv", format_csv(link_header, link_rows))


def _sum_utilization_over_slots(episodes: EpisodeSet, results: Sequence[AgentResult]) -> Array:
    """Return the [len(results), M + D] utilization of each resource, summed over all slots of `episodes`."""
    network, start = episodes.groups[0].context.network, 0
    totals = np.zeros((len(results), network.edge_clouds + network.directed_links))
    for chunk in episodes.iter_chunks():
        times, end = chunk.instance.service_times.select_rows(chunk.rows), start + len(chunk.rows)
        for total, result in zip(totals, results, strict=True):
            total += times.compute_utilization(result.record.final_action[start:end])
        start = end
    return totals
