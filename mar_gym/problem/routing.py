"""The fixed routes from every router to each target, which is the router of an edge cloud or the gateway.

A route has the minimum delay, then the minimum number of links, and then the lowest-numbered next hop at each router.
"""

from typing import NamedTuple

import numpy as np
from scipy.sparse import csgraph, csr_array

from mar_gym.common.arrays import Array, make_read_only
from mar_gym.common.jit import kernel
from mar_gym.problem.requests import NONE

_NANOSECONDS_PER_MS = 1e6  # Whole nanoseconds add exactly, so that routes of equal delay tie.
_BITS_PER_BYTE = 8


class Routes(NamedTuple):
    """The routes from N routers to T targets, and the D directions of the links with a bandwidth that they use.

    The directed links `d` and `d ^ 1` are the two directions of one link.
    """

    next_router: Array  # [T, N] the next hop toward the target, or NONE at the target
    next_link: Array  # [T, N] the directed link to the next hop, or NONE if it has no bandwidth
    links: Array  # [D, 2] the start and end router of each directed link
    link_ms_per_kb: Array  # [D] the transmission time
    route_ms_per_kb: Array  # [N, T] the sum of `link_ms_per_kb` over the route

    @classmethod
    def from_links(cls, router_count: int, links: Array, link_ms: Array, link_mbps: Array, targets: Array) -> Routes:
        """Compute the routes among `router_count` routers to the routers `targets`.

        The [L, 2] undirected `links` have the delays `link_ms` and the bandwidths `link_mbps`, which may be infinite.
        """
        delay_ns = np.rint(link_ms * _NANOSECONDS_PER_MS)
        selected = select_fastest_links(links, delay_ns)
        arcs = np.stack([links[selected], links[selected, ::-1]], axis=1).reshape(-1, 2).astype(np.int64)
        arc_ns, arc_ms_per_kb = delay_ns[selected].repeat(2), _BITS_PER_BYTE / link_mbps[selected].repeat(2)
        graph = csr_array((arc_ns, tuple(arcs.T)), shape=(router_count, router_count))
        order = np.argsort(arcs[:, 0], kind="stable")
        arc_starts = np.searchsorted(arcs[order, 0], np.arange(router_count + 1))
        distance_ns = csgraph.dijkstra(graph, indices=targets)
        next_arc, route_ms_per_kb = _build_route_trees(
            targets.astype(np.int64), distance_ns, arc_starts, order, arcs[:, 1].copy(), arc_ns, arc_ms_per_kb
        )
        # The appended entries are those of the index NONE.
        is_used = np.isin(np.arange(len(arcs)) // 2, next_arc // 2) & (arc_ms_per_kb > 0)
        link_of_arc = np.r_[np.where(is_used, np.cumsum(is_used) - 1, NONE), NONE].astype(np.int32)
        next_router = np.r_[arcs[:, 1], NONE].astype(np.int32)[next_arc]
        routes = cls(next_router, link_of_arc[next_arc], arcs[is_used], arc_ms_per_kb[is_used], route_ms_per_kb)
        return make_read_only(routes)

    def list_routers(self, start: int, target: int) -> list[int]:
        """Return the routers on the route from the router `start` to the target of index `target`, including both."""
        routers = [start]
        while (router := int(self.next_router[target, routers[-1]])) != NONE:
            routers.append(router)
        return routers


def select_fastest_links(links: Array, delays: Array) -> Array:
    """Return the indices of the [L, 2] `links` that routes may use, in the order of their sorted routers.

    Loops are omitted. Of parallel links, the first with the minimum entry of `delays` is selected.
    """
    order = np.argsort(delays, kind="stable")
    pairs, first_indices = np.unique(np.sort(links[order], axis=1), axis=0, return_index=True)
    return np.asarray(order[first_indices][pairs[:, 0] != pairs[:, 1]])


@kernel
def _build_route_trees(
    targets: Array,
    distance_ns: Array,
    arc_starts: Array,
    arcs_by_router: Array,
    arc_end: Array,
    arc_ns: Array,
    arc_ms_per_kb: Array,
) -> tuple[Array, Array]:
    """Return the [T, N] first arc of each route and its [N, T] transmission time per kB.

    A breadth-first search from each of `targets` follows the arcs on shortest paths. The arcs that leave router `n`
    are `arcs_by_router[arc_starts[n]:arc_starts[n + 1]]`.
    """
    target_count, router_count = distance_ns.shape
    next_arc, route_ms_per_kb = np.full(distance_ns.shape, NONE, np.int32), np.zeros((router_count, target_count))
    queue = np.empty(router_count, np.int64)
    for t in range(target_count):
        hop_counts = np.full(router_count, NONE)
        queue[0], hop_counts[targets[t]], position, queue_size = targets[t], 0, 0, 1
        while position < queue_size:
            hop = queue[position]
            position += 1
            for k in range(arc_starts[hop], arc_starts[hop + 1]):
                arc = arcs_by_router[k]
                router = arc_end[arc]
                if distance_ns[t, router] != distance_ns[t, hop] + arc_ns[arc]:
                    continue
                if hop_counts[router] == NONE:
                    queue[queue_size], hop_counts[router] = router, hop_counts[hop] + 1
                    queue_size += 1
                elif hop_counts[router] <= hop_counts[hop] or arc_end[next_arc[t, router]] < hop:
                    continue
                next_arc[t, router] = arc ^ 1
                route_ms_per_kb[router, t] = route_ms_per_kb[hop, t] + arc_ms_per_kb[arc]
    return next_arc, route_ms_per_kb
