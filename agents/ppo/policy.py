"""The policy of `ppo`. It does not require Stable-Baselines3."""

from typing import override

from mar_gym.agents.base import AgentError, Context, Policy
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.common.networks import PriceNetwork
from mar_gym.agents.common.policies import AnyFeatureExtractor, PricePolicy
from mar_gym.agents.ppo.features import SessionFeatureExtractor, SessionQueueingFeatureExtractor
from mar_gym.common.arrays import Array


class PpoPolicy(PricePolicy):
    """A price policy with one message-passing layer. If it is trained on sessions, it also weights migration."""

    @classmethod
    @override
    def get_extractor_class(cls, checkpoint: Checkpoint) -> type[AnyFeatureExtractor]:
        if checkpoint.metadata["slots"] == 1:
            return super().get_extractor_class(checkpoint)
        return SessionQueueingFeatureExtractor if checkpoint.metadata["has_queueing"] else SessionFeatureExtractor

    @classmethod
    @override
    def create_model(cls, checkpoint: Checkpoint) -> PriceNetwork:
        feature_count, ec_count = cls.get_extractor_class(checkpoint).feature_count, checkpoint.network.edge_clouds
        hidden_size, has_migration = checkpoint.metadata["settings"]["hidden"], checkpoint.metadata["slots"] > 1
        return PriceNetwork(feature_count, hidden_size, 1, ec_count, has_migration=has_migration)

    @override
    def start(self, context: Context, seeds: Array) -> Policy:
        if self.metadata["slots"] > 1 and context.dimensions.slot_count == 1:
            raise AgentError(
                f"{self.checkpoint.origin} is trained on sessions (slots={self.metadata['slots']}) and requires "
                f"slots > 1, got slots={context.dimensions.slot_count}: retrain it on this scenario"
            )
        return super().start(context, seeds)
