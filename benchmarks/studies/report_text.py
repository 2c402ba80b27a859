"""The text of a report: field labels, the glossary, and the sentences that describe a panel."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import PurePath

from mar_gym.benchmarks.evaluation.metrics import COST, GAP
from mar_gym.benchmarks.reporting.score_tables import format_p_value
from mar_gym.benchmarks.reporting.tables import format_estimate
from mar_gym.benchmarks.studies.definition import POOLED_FIELD
from mar_gym.benchmarks.studies.panels import Panel

_FIELD_LABELS = {
    "requests": "number of requests",
    "units": "units on each edge cloud",
    "edge_clouds": "number of edge clouds",
    "mobility": "probability of moving",
    "cache_mb": "cache on each edge cloud (MB)",
    "session_slots": "mean length of a session (slots)",
    "migration_ms": "fixed cost of a migration (ms)",
    "migration_ms_per_mb": "cost of migrating data (ms/MB)",
    "failure_rate": "probability of an outage in a slot",
    "repair_slots": "mean length of an outage (slots)",
    "accuracy_ms": "price of lost accuracy (ms)",
    "frame_rate_hz": "frame rate (Hz)",
    "core_ghz": "speed of a core (GHz)",
    "link_mbps": "link bandwidth (Mbit/s)",
    "payload_kb": "payload (kB)",
    **{f"payload_kb.{part}": f"size of the {part} (kB)" for part in ("frame", "features", "result")},
}
_UNITS_BY_SUFFIX = {"ms": "ms", "mb": "MB", "s": "s", "km": "km", "slots": "slots"}
_GLOSSARY = {
    "gap": "An agent's mean cost minus the optimal mean cost on the same episodes. By default the cost is the delay.",
    "bound": "A certified lower bound that replaces an unproven optimum. The true gap is at most the reported gap.",
    "online": "Places each request on arrival.",
    "controller": "Places all requests of a slot together, without information on later slots.",
    "planner": "Receives the complete episode in advance. Its lines are dashed.",
    "p95": "The 95th percentile of the delay.",
    "realised": "The delay to the users' actual destinations.",
    "transmission": "The part of the delay in which idle links send the frame, the features and the result.",
    "queueing": "The part of the delay that the load on shared processors and links adds.",
    "overloaded": "Requests that use a processor or a link whose utilization exceeds 90%.",
    "utilization": "The work that a processor or one direction of a link receives, as a fraction of its capacity. "
    "The mean and the maximum are over the resources in one slot, and are then averaged over the slots.",
    "migration": "The cost of moving a session's functions to other edge clouds.",
    "moves": "The number of migrated functions per request.",
    "forced": "Migrations caused by the outage of an edge cloud.",
    "outage": "An agent's mean cost minus its mean cost on the same episodes without outages.",
    "split": "Requests whose compute and storage functions are on different edge clouds.",
    "backup": "Requests whose action was infeasible and was replaced by a backup edge cloud.",
    "late": "Requests whose delay exceeds the deadline.",
    "Holm": "The p-value of a paired t-test, corrected by Holm's method for all pairs of agents at one swept value. "
    "A difference is significant below 0.05.",
    "agrees": "Requests with the same action as in the optimal plan.",
}


def abbreviate_metric_key(key: str) -> str:
    """Shorten the metric `key` for use in a file name. For example, `mean_delay_ms` becomes `delay`."""
    return key.removeprefix("mean_").removesuffix("_ms").replace("realised_delay", "realised").replace("/", "-")


def format_field_label(field: str) -> str:
    """Return the label of `field`: "deadline (ms)" for `deadline_ms`, and "rate of Name" for `args.Name.rate`."""
    if field in _FIELD_LABELS:
        return _FIELD_LABELS[field]
    *parents, leaf = field.split(".")
    stem, _, suffix = leaf.rpartition("_")
    name, unit = (stem, f" ({_UNITS_BY_SUFFIX[suffix]})") if stem and suffix in _UNITS_BY_SUFFIX else (leaf, "")
    qualifier = f" of {'.'.join(parents[1:] or parents)}" if parents else ""
    return name.replace("_", " ") + qualifier + unit


def format_field_value(value: object) -> str:
    """Format the field value `value` for display.

    An absolute path is shortened to its file name, other strings are unchanged, and other types are encoded as JSON.
    """
    if isinstance(value, str):
        return PurePath(value).name if PurePath(value).is_absolute() else value
    return json.dumps(value, ensure_ascii=False)


def select_glossary_terms(texts: Iterable[str]) -> dict[str, str]:
    """Return the definitions of the glossary terms that occur in `texts`."""
    words = set(re.findall(r"\w+", " ".join(texts)))
    return {term: definition for term, definition in _GLOSSARY.items() if term in words}


def describe_sweep(panel: Panel) -> str:
    """Return a sentence that names the scenario, the fixed fields and the swept values of `panel`."""
    text = f"Scenario {panel.scenario}"
    for field, value in panel.fixed_fields.items():
        text += f", {format_field_label(field)} {format_field_value(value)}"
    if panel.axis:
        text += f"; {format_field_label(panel.axis)} swept over {', '.join(map(format_field_value, panel.values))}"
    return f"{text}."


def describe_best_agents(panel: Panel) -> str:
    """Return sentences that name the best agents by `panel.ranking_metric`, and for the cost, the paired tests."""
    metric, sentences = panel.ranking_metric, []
    best_agents = [panel.select_best_agents(metric, index) for index in range(len(panel.values))]
    for kind, title in ("online", "online agent"), ("controller", "controller"):
        indices_by_agents = defaultdict(list)
        for index, agents_by_kind in enumerate(best_agents):
            if kind in agents_by_kind:
                indices_by_agents[tuple(agents_by_kind[kind])].append(index)
        if not indices_by_agents:
            continue
        clauses = [_describe_tied_agents(panel, agents, indices) for agents, indices in indices_by_agents.items()]
        criterion = "" if metric.key == COST else f" by {metric.description}"
        sentences.append(f"Best {title}{criterion}: {'; '.join(clauses)}.")
        indices = [] if criterion else [index for indices in indices_by_agents.values() for index in indices]
        comparisons = [item for index in indices for item in panel.list_best_agent_comparisons(kind, index)]
        if indistinguishable := dict.fromkeys(item.other for item in comparisons if not item.is_significant):
            scope = " at one or more values" if panel.axis else ""
            sentences.append(f"No significant difference{scope} from: {', '.join(indistinguishable)}.")
        elif comparisons:
            p_value = format_p_value(max(comparisons, key=lambda item: item.holm_p_value))
            sentences.append(f"The differences are significant (largest Holm p: {p_value}).")
    return " ".join(sentences)


def describe_selection(panel: Panel) -> str:
    """Return sentences that say on which episodes the agents' settings in `panel` were compared, if any vary."""
    experiment, sentences = panel.experiment, []
    if episode_counts := sorted({trial.episode_count for point in panel.point_results for trial in point.trials}):
        sentences.append(
            f"Selected on {' or '.join(map(str, episode_counts))} validation episodes: "
            f"{', '.join(map(format_field_label, experiment.tune))}. Only the selected values ran on the test episodes."
        )
    if experiment.swept_agent_keys:
        sentences.append(
            f"Compared on the test episodes: {', '.join(map(format_field_label, experiment.swept_agent_keys))}. "
            "The result of the best value is therefore optimistic; the key tune selects on validation episodes."
        )
    return " ".join(sentences)


def _describe_tied_agents(panel: Panel, agents: Sequence[str], value_indices: list[int]) -> str:
    names = agents[0] if len(agents) == 1 else f"a tie between {', '.join(agents[:-1])} and {agents[-1]}"
    if panel.axis is None:
        metric = panel.metrics[GAP] if panel.ranking_metric.key == COST else panel.ranking_metric
        value = format_estimate(*panel.agents[agents[0]][0].estimate_metric(metric.key), metric.format_spec)
        value += "" if metric.unit in ("", "%") else f" {metric.unit}"
        return f"{names}, with a {metric.description} of {value}" if metric.key == GAP else f"{names}, with {value}"
    if len(value_indices) == len(panel.values):
        return f"{names}, at every value"
    return f"{names} at {', '.join(format_field_value(panel.values[index]) for index in value_indices)}"


def describe_interval_coverage(panel: Panel) -> str:
    """Return a text that lists the episodes, networks and seeds that the confidence intervals of `panel` cover."""
    episode_counts = sorted({len(result.record.request_counts) for result in panel.results})
    text = f"{' or '.join(map(str, episode_counts))} episodes"
    if network_counts := sorted({len(point.features.networks) for point in panel.point_results} - {0}):
        text = f"{' or '.join(map(str, network_counts))} networks, which share {text}"
    if any(result.config.seed is not None for result in panel.results):
        text += f"; training seeds {', '.join(map(str, panel.experiment.training_seeds))}"
    if network_seeds := panel.experiment.sweep.get(POOLED_FIELD):
        text += f"; network seeds {', '.join(map(str, network_seeds))}"
    return text


def describe_settings(panel: Panel) -> dict[str, str]:
    """Return the non-default scenario fields that all points of `panel` share, and the options of its agents."""
    overrides, experiment = [point.scenario_overrides for point in panel.point_results], panel.experiment
    settings = {
        field: value
        for field, value in overrides[0].items()
        if field not in panel.fixed_fields and all(fields.get(field) == value for fields in overrides)
    }
    for entry in experiment.agents:
        options = entry.args | experiment.options.get(entry.name, {})
        is_trained = any(pooled.training_summaries for pooled in panel.agents.get(entry.name, {}).values())
        if is_trained and (training_scenario := entry.train_on or experiment.train_on):
            options["trained on"] = training_scenario
        settings |= {f"{entry.name}: {name}": value for name, value in options.items()}
    return {name: format_field_value(value) for name, value in settings.items()}
