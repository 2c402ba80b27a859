"""The mapping interface that the results of `evaluate` and `run_benchmark` share, and their conversion to pandas."""

import reprlib
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from mar_gym.benchmarks.reporting.tables import Section, format_sections_as_html, format_sections_as_text
from mar_gym.common.errors import require_extra

if TYPE_CHECKING:
    import pandas as pd

type DataFrame = pd.DataFrame  # An alias is evaluated lazily, so `inspect.signature` works without importing pandas.

format_short_repr = reprlib.Repr(maxlist=20, maxstring=40).repr


class AgentMetrics(Mapping[str, dict[str, Any]]):
    """A read-only mapping from agent names to metrics, which `print` and notebooks show as tables."""

    def __getitem__(self, name: str) -> dict[str, Any]:
        return self._metrics_by_agent[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._metrics_by_agent)

    def __len__(self) -> int:
        return len(self._metrics_by_agent)

    def __str__(self) -> str:
        return format_sections_as_text(self._build_sections())

    def _repr_html_(self) -> str:
        return format_sections_as_html(self._build_sections())

    @property
    @abstractmethod
    def _metrics_by_agent(self) -> Mapping[str, dict[str, Any]]:
        """The items of the mapping."""

    @abstractmethod
    def _build_sections(self) -> Sequence[Section]:
        """Return the content of the text and HTML forms."""


def flatten_summary(summary: Mapping[str, Any]) -> dict[str, object]:
    """Return the metric columns of `summary`, with a low and a high column for each interval."""
    row: dict[str, object] = {}
    for key, value in summary.items():
        if "_ci95" in key:
            row[key.replace("ci95", "low")], row[key.replace("ci95", "high")] = value or (None, None)
        elif key not in ("name", "networks"):
            row[key] = value
    return row


def build_data_frame(rows: Sequence[Mapping[str, object]], agent_names: Sequence[str] | None = None) -> DataFrame:
    """Return `rows` as a `DataFrame` in which None is NaN. With `agent_names`, they are its index, named "agent"."""
    with require_extra("pandas", "to_pandas"):
        import pandas as pd
    records = [{key: float("nan") if value is None else value for key, value in row.items()} for row in rows]
    return pd.DataFrame(records, index=None if agent_names is None else pd.Index(agent_names, name="agent"))
