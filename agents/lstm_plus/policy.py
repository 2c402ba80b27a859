"""The policies of `lstm-plus` with one slot, and of `general`."""

import functools
from typing import override

from mar_gym.agents.base import Context, Policy
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.pretrained import load_general_checkpoint
from mar_gym.agents.common.networks import PriceNetwork
from mar_gym.agents.common.policies import PricePolicy
from mar_gym.common.arrays import Array


class LstmPlusPolicy(PricePolicy):
    """A price policy with several message-passing layers and an optional LSTM."""

    @classmethod
    @override
    def create_model(cls, checkpoint: Checkpoint) -> PriceNetwork:
        config, feature_count = checkpoint.metadata["settings"], cls.get_extractor_class(checkpoint).feature_count
        embedding_count = checkpoint.network.edge_clouds if checkpoint.is_network_specific else 0
        return PriceNetwork(feature_count, config["hidden"], config["layers"], embedding_count, config["recurrent"])


class General:
    """An `LstmPlusPolicy` with the bundled pretrained weights, which supports any topology."""

    def start(self, context: Context, seeds: Array) -> Policy:
        """Return the policy for a batch of episodes in `context`. It is deterministic, so it ignores `seeds`."""
        return _load_general_policy(context.network.frame_rate_hz > 0).start(context, seeds)


@functools.cache
def _load_general_policy(has_queueing: bool) -> LstmPlusPolicy:
    return LstmPlusPolicy(load_general_checkpoint(has_queueing))
