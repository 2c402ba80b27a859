"""`lookahead`: each slot's optimum of the current cost plus each session's expected cost-to-go."""

import numpy as np

from mar_gym.agents.base import AgentError, Context, Run
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.metadata import create_metadata
from mar_gym.agents.checkpoints.policy import CheckpointPolicy
from mar_gym.agents.controllers.config import LookaheadConfig
from mar_gym.agents.controllers.session_values import SessionValues, fit_session_values
from mar_gym.agents.controllers.tuning import estimate_tuning_episode_count, save_controller, tune_parameter
from mar_gym.common.arrays import Array
from mar_gym.common.schema import validate_model
from mar_gym.problem.network import Network
from mar_gym.problem.slot import Slot
from mar_gym.solvers import solve

_HORIZON_DECAY = 0.6  # With n later slots, the cost-to-go has the weight 1 - _HORIZON_DECAY**n.
_TRUST_BOUNDS = 0.4, 1.3


def require_training_conditions(policy: CheckpointPolicy, network: Network) -> None:
    """Raise an `AgentError` unless `network` has the layout and the queues on which `policy` priced its cost-to-go."""
    policy.require_network(network)
    policy.require_same_queueing(network)
    expected, actual = policy.checkpoint.network.directed_links, network.directed_links
    if network.frame_rate_hz and actual != expected:
        raise AgentError(
            f"{policy.checkpoint.origin} is trained with queues at {expected} directed links, got {actual} (see "
            "link_mbps and payload_kb): retrain it on this scenario"
        )


class Lookahead(CheckpointPolicy):
    """A controller that minimizes the cost of each slot plus a cost-to-go from a lookup table."""

    def decide(self, slot: Slot) -> Array:
        """Return the actions that minimize the cost of `slot` plus the weighted cost-to-go."""
        require_training_conditions(self, slot.network)
        weight = self.metadata["tuned"]["trust"] * (1 - _HORIZON_DECAY ** (slot.slots_left - 1))
        cost_to_go_ms = SessionValues(**self.checkpoint.arrays).predict_cost_to_go(slot)
        extra_costs_ms = np.multiply(cost_to_go_ms, weight, dtype=float)
        return solve(slot, extra_costs_ms=extra_costs_ms, quick=True, verify=False).actions


class LookaheadTuner:
    """The learner of `lookahead`, which fits `SessionValues` and tunes their weight `trust`."""

    def train(self, context: Context, run: Run) -> Lookahead:
        """Fit the cost-to-go in `context`, and tune its weight unless `run.options` specifies `trust`."""
        config = validate_model(LookaheadConfig, run.options, "options")
        assert context.demand is not None
        episode_count = config.episodes or estimate_tuning_episode_count(context)
        metadata = create_metadata("lookahead", config, run.seed, context, reads_request_types=True)
        arrays = fit_session_values(context.demand, episode_count)._asdict()

        def create_controller(trust: float) -> Lookahead:
            return Lookahead(Checkpoint(metadata | {"tuned": {"trust": trust}}, arrays))

        trust = config.trust
        if trust is None:
            trust = tune_parameter(run, create_controller, _TRUST_BOUNDS, episode_count, trial_count=5)
        return save_controller(create_controller(trust), run)
