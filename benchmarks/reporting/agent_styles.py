"""The colour, marker and label of each agent in figures."""

import itertools
from collections.abc import Mapping
from typing import Any

type AgentStyles = Mapping[str, dict[str, Any]]  # The keyword arguments of `Axes.plot`, by agent name.

# Each agent has its own colour. Agents with similar colours have different markers.
_BUILTIN_STYLES = {
    "optim": ("#000000", "o"),
    "optim-unsplit": ("#555555", "s"),
    "search": ("#2f4f4f", "d"),
    "fact": ("#999999", "X"),
    "myopic": ("#8c6d31", "h"),
    "weighted": ("#17becf", "<"),
    "lyapunov": ("#b39ddb", ">"),
    "lookahead": ("#1a1a99", "*"),
    "rands": ("#b5b52b", "x"),
    "cfs": ("#e69f00", "v"),
    "util": ("#cc79a7", "^"),
    "greedy": ("#d55e00", "s"),
    "selfish": ("#a50f15", "8"),
    "load-blind": ("#6f8fa6", "H"),
    "always": ("#ff9d7a", "p"),
    "never": ("#5a2d0c", "P"),
    "price": ("#009e73", "D"),
    "general": ("#e7298a", "^"),
    "lstm": ("#56b4e9", "P"),
    "lstm-masked": ("#7f3c8d", "p"),
    "lstm-plus": ("#0072b2", "o"),
    "ppo": ("#7ac943", "d"),
}
_FALLBACK_COLORS = "#ff1f1f", "#6a3dff", "#006400", "#f032e6", "#e6c700", "#00806e", "#3d7bff"


def make_agent_styles(agent_kinds: Mapping[str, str]) -> AgentStyles:
    """Return a plot style for each agent in `agent_kinds`: fixed for built-in agents, and dashed for planners."""
    fallback_styles = zip(itertools.cycle(_FALLBACK_COLORS), itertools.cycle("oD^svPX*"))
    styles = {}
    for name, kind in agent_kinds.items():
        color, marker = _BUILTIN_STYLES.get(name) or next(fallback_styles)
        styles[name] = {"color": color, "marker": marker, "markersize": 4, "linewidth": 1.1}
        if kind == "planner":
            styles[name] |= {"linestyle": "--", "markerfacecolor": "white"}
    return styles


def format_agent_label(name: str, kind: str) -> str:
    """Return `name`, with the suffix "(planner)" if `kind` is "planner"."""
    return f"{name} (planner)" if kind == "planner" else name
