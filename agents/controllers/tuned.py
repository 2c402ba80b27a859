"""`weighted` and `lyapunov`: `myopic` with a different weight on the migration cost."""

from dataclasses import replace

from mar_gym.agents.base import Context, Run
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.metadata import create_metadata
from mar_gym.agents.checkpoints.policy import CheckpointPolicy
from mar_gym.agents.controllers.config import LyapunovConfig, WeightedConfig
from mar_gym.agents.controllers.myopic import Myopic
from mar_gym.agents.controllers.tuning import estimate_tuning_episode_count, save_controller, tune_parameter
from mar_gym.common.arrays import Array
from mar_gym.common.schema import validate_model
from mar_gym.problem.slot import Slot

_WEIGHT_BOUNDS = 0.03, 2.0


class Weighted(CheckpointPolicy):
    """A controller that multiplies the migration cost by the constant `metadata["tuned"]["weight"]`."""

    def decide(self, slot: Slot) -> Array:
        """Return the optimal actions for `slot` under the tuned weight."""
        return Myopic(self.metadata["tuned"]["weight"]).decide(slot)


class Lyapunov(CheckpointPolicy):
    """A controller that weights the migration cost by Q / `v`, where Q accumulates its excess over `budget_ms`."""

    _queue_ms = 0.0
    _previous_slots_left = 0

    def decide(self, slot: Slot) -> Array:
        """Return the optimal actions for `slot` with the migration weight Q / `v`, and update the queue Q."""
        budget_ms, v = self.metadata["tuned"]["budget_ms"], self.metadata["tuned"]["v"]
        empty_slot_count = max(self._previous_slots_left - slot.slots_left - 1, 0)
        queue_ms = max(self._queue_ms - empty_slot_count * budget_ms, 0)
        actions = Myopic(queue_ms / v).decide(slot)
        self._queue_ms = max(queue_ms + slot.migration_ms(actions).sum() - budget_ms, 0)
        self._previous_slots_left = slot.slots_left
        return actions


class WeightedTuner:
    """The learner of `weighted`, which tunes the migration cost `weight` on validation episodes."""

    def train(self, context: Context, run: Run) -> Weighted:
        """Tune the migration weight in `context`, unless `run.options` specifies it."""
        config = validate_model(WeightedConfig, run.options, "options")
        weight = config.weight
        if weight is None:
            weight = tune_parameter(
                run, Myopic, _WEIGHT_BOUNDS, config.episodes or estimate_tuning_episode_count(context)
            )
        metadata = create_metadata("weighted", config, run.seed, context)
        return save_controller(Weighted(Checkpoint(metadata | {"tuned": {"weight": weight}}, {})), run)


class LyapunovTuner:
    """The learner of `lyapunov`, which derives `budget_ms` and tunes `v` on validation episodes."""

    def train(self, context: Context, run: Run) -> Lyapunov:
        """Determine the migration budget and tune V in `context`, unless `run.options` specifies them."""
        config = validate_model(LyapunovConfig, run.options, "options")
        budget_ms, episode_count = config.budget_ms, config.episodes or estimate_tuning_episode_count(context)
        if budget_ms is None:
            silent_run = replace(run, report=lambda step, metrics: None)  # These trials belong to `weighted`.
            weight = tune_parameter(silent_run, Myopic, _WEIGHT_BOUNDS, episode_count)
            record = run.validate.record_episodes(Myopic(weight), episode_count)
            slot_count = len(record.request_counts) * context.dimensions.slot_count
            budget_ms = float(record.optional_columns["migration_ms"].sum() / slot_count)
        metadata = create_metadata("lyapunov", config, run.seed, context)

        def create_controller(v: float) -> Lyapunov:
            return Lyapunov(Checkpoint(metadata | {"tuned": {"budget_ms": budget_ms, "v": v}}, {}))

        scale_ms = max(budget_ms, 1.0)
        v = config.v or tune_parameter(run, create_controller, (scale_ms, 300 * scale_ms), episode_count)
        return save_controller(create_controller(v), run)
