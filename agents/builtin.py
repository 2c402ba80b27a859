"""The specs of the built-in agents. Their modules are imported lazily, since the learners require torch."""

import functools
import pkgutil
from dataclasses import replace
from typing import Any

from mar_gym.agents.base import AgentKind
from mar_gym.agents.controllers.config import LookaheadConfig, LyapunovConfig, WeightedConfig
from mar_gym.agents.lstm.config import LstmConfig
from mar_gym.agents.lstm_plus.config import LstmPlusConfig
from mar_gym.agents.ppo.config import PpoConfig, SessionPpoConfig
from mar_gym.agents.session_lstm.config import SessionLstmConfig
from mar_gym.agents.spec import AgentSpec
from mar_gym.common.serialization import compute_digest

OPTIMUM = "optim"


def _create_builtin_spec(name: str, kind: AgentKind, class_path: str, summary: str, **fields: Any) -> AgentSpec:
    factory = functools.partial(pkgutil.resolve_name, f"mar_gym.agents.{class_path}")
    return AgentSpec(name, factory, compute_digest(name, class_path), builtin_kind=kind, summary=summary, **fields)


def _create_planner_spec(name: str, summary: str, **arguments: object) -> AgentSpec:
    return _create_builtin_spec(name, "planner", "planners:Optimiser", summary, arguments=arguments)


def _create_baseline_spec(name: str, class_name: str, summary: str) -> AgentSpec:
    return _create_builtin_spec(name, "online", f"heuristics.baselines:{class_name}", summary)


def _create_tuner_spec(name: str, class_path: str, summary: str, **fields: Any) -> AgentSpec:
    """Return the spec of the learner that tunes the controller class at `class_path`.

    In a scenario with one slot there is no migration, so the spec is replaced by that of `myopic`.
    """
    spec = _create_builtin_spec(name, "learner", f"{class_path}Tuner", summary, **fields)
    return replace(
        spec,
        policy_class_path=class_path,
        depends_on_seed=False,
        computes_validation_gap=False,
        uses_device=False,
        single_slot_spec=_MYOPIC,
    )


_MYOPIC = _create_builtin_spec(
    "myopic", "controller", "controllers.myopic:Myopic", "Each slot's optimum, including migration."
)
_SESSION_FACT = _create_builtin_spec(
    "fact", "controller", "controllers.myopic:Myopic", "", arguments={"mobility": False}
)
_LSTM = _create_builtin_spec(
    "lstm",
    "learner",
    "lstm.trainer:LstmLearner",
    "The paper's LSTM, which observes only source and destination.",
    config_class=LstmConfig,
    policy_class_path="lstm.policy:LstmPolicy",
    takes_labels=True,
    is_network_specific=True,
)
_SESSION_LSTM = _create_builtin_spec(
    "lstm-plus",
    "learner",
    "session_lstm.trainer:SessionLstmLearner",
    "An LSTM that predicts each session's cost-to-go.",
    config_class=SessionLstmConfig,
    policy_class_path="session_lstm.policy:SessionLstmPolicy",
    reads_request_types=True,
    is_network_specific=True,
)
_PPO = _create_builtin_spec(
    "ppo",
    "learner",
    "ppo.trainer:PpoLearner",
    "MaskablePPO on the native vector environment.",
    config_class=PpoConfig,
    policy_class_path="ppo.policy:PpoPolicy",
    is_network_specific=True,
)
_SPECS = (
    _create_planner_spec(OPTIMUM, "The minimum total cost in hindsight: a lower bound for every agent."),
    _create_planner_spec("optim-unsplit", "The optimum with both functions on one EC.", split=False),
    replace(
        _create_planner_spec("fact", "The optimum for stationary users; in sessions, per slot.", mobility=False),
        multi_slot_spec=_SESSION_FACT,
    ),
    _create_planner_spec("search", "A metaheuristic for any problem size and cache size.", solver="search"),
    _MYOPIC,
    _create_tuner_spec(
        "weighted", "controllers.tuned:Weighted", "myopic with a tuned migration weight.", config_class=WeightedConfig
    ),
    _create_tuner_spec(
        "lyapunov",
        "controllers.tuned:Lyapunov",
        "myopic with a virtual queue that enforces a migration budget.",
        config_class=LyapunovConfig,
    ),
    _create_tuner_spec(
        "lookahead",
        "controllers.lookahead:Lookahead",
        "Each slot's optimum of the current cost plus the expected cost-to-go.",
        config_class=LookaheadConfig,
        is_network_specific=True,
        reads_request_types=True,
    ),
    _create_baseline_spec("rands", "Rands", "A uniformly random action."),
    _create_baseline_spec("cfs", "Cfs", "The nearest EC with capacity for both functions."),
    _create_baseline_spec("util", "Util", "The nearest EC, or a less loaded one if its utilization is high."),
    _create_baseline_spec("greedy", "Greedy", "The valid action of minimum cost."),
    _create_baseline_spec("selfish", "Selfish", "greedy without the queueing delay that it causes other requests."),
    _create_baseline_spec("load-blind", "LoadBlind", "greedy without any queueing delay."),
    _create_baseline_spec("always", "Always", "greedy without the migration cost, so that it follows the user."),
    _create_baseline_spec("never", "Never", "The current action while it is valid, and otherwise greedy."),
    _create_builtin_spec(
        "price",
        "online",
        "heuristics.price:Price",
        "The minimum of cost plus prices from the expected demand.",
        needs_demand=True,
    ),
    _create_builtin_spec(
        "general",
        "online",
        "lstm_plus.policy:General",
        "A pretrained policy for any network, included in the package.",
        needs_demand=True,
    ),
    _LSTM,
    replace(_LSTM, name="lstm-masked", summary="The weights of lstm, restricted to valid actions.", base_learner=_LSTM),
    _create_builtin_spec(
        "lstm-plus",
        "learner",
        "lstm_plus.trainer:LstmPlusLearner",
        "A state-aware LSTM that learns the expert's prices.",
        config_class=LstmPlusConfig,
        policy_class_path="lstm_plus.policy:LstmPlusPolicy",
        multi_slot_spec=_SESSION_LSTM,
    ),
    replace(_PPO, multi_slot_spec=replace(_PPO, config_class=SessionPpoConfig)),
)
BUILTIN_AGENTS = {spec.name: spec for spec in _SPECS}
