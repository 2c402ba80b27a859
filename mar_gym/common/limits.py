"""Limits on input sizes, which are checked before any large allocation."""

from mar_gym.common.errors import InputError

MAX_ROUTERS = 50_000
MAX_RANDOM_ROUTERS = 5000
MAX_NETWORKS = 10_000  # Networks in one split of a family.
MAX_LINKS = 500_000
MAX_EDGE_CLOUDS = 500
MAX_SLOT_REQUESTS = 100_000
MAX_SLOTS = 100_000
MAX_EPISODE_REQUESTS = 2_000_000  # Slots × requests in one episode.
MAX_FRAME_SIZES = 32
MAX_REQUEST_TYPES = 64
MAX_OBJECTS = 100_000
MAX_OBJECTS_PER_REQUEST = 100
MAX_FILE_BYTES = 500_000_000
MAX_SPARSE_SHEET_CELLS = 1_000_000  # Cells in the used range of a worksheet that is under 5% filled.
MAX_TRACE_ROWS = 50_000_000  # Records of a trace, or requests in all its slots.
MAX_MOVES = 50_000_000  # Entries in a table of move probabilities.
MAX_BATCH_BYTES = 8_000_000_000  # Memory of all sub-environments of a vector environment.
MAX_EVALUATED_REQUESTS = 200_000_000  # Episodes × requests in one evaluation or label set.
MAX_SERIALIZED_BYTES = 10_000_000_000  # Output of `serialize_arrays`; the largest label set fits with a margin.
MAX_MAGNITUDE = 1e9  # Any delay, size or amount of work.
MAX_SOLVED_COST_MS = 100_000_000_000  # Cost of placing one function; above it, rounding errors invalidate the bounds.


def check_limit(description: str, value: int, limit: int) -> None:
    """Raise an `InputError` that starts with `description` if `value` exceeds `limit`."""
    if value > limit:
        raise InputError(f"{description} must be <= {limit:,}, got {value:,}")
