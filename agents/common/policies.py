"""The base classes of the neural policies."""

from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import nn

from mar_gym.agents.base import Context, Policy
from mar_gym.agents.checkpoints.checkpoint import Checkpoint
from mar_gym.agents.checkpoints.migrations import Version1FeatureExtractor, has_version_1_features
from mar_gym.agents.checkpoints.policy import CheckpointPolicy
from mar_gym.agents.common.demand_statistics import DemandStatistics
from mar_gym.agents.common.features import FeatureExtractor
from mar_gym.agents.common.inference import PackedPriceNetwork, predict_corrections
from mar_gym.agents.common.networks import PriceNetwork, load_weights
from mar_gym.agents.common.queueing_features import QueueingFeatureExtractor
from mar_gym.agents.heuristics.pricing import select_priced_actions
from mar_gym.agents.heuristics.slot_tracker import SlotTracker
from mar_gym.common.arrays import Array
from mar_gym.simulator.observation_schema import Observations

type AnyFeatureExtractor = FeatureExtractor | QueueingFeatureExtractor | Version1FeatureExtractor


class NeuralPolicy[Model: nn.Module](CheckpointPolicy, ABC):
    """A policy whose `model` is a torch module with the weights of `checkpoint`."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        with torch.random.fork_rng(devices=[]):  # The discarded initial weights must not advance torch's generator.
            self.model = self.create_model(checkpoint).eval()
        load_weights(self.model, checkpoint.arrays)

    @classmethod
    @abstractmethod
    def create_model(cls, checkpoint: Checkpoint) -> Model:
        """Create an untrained model with the architecture that the metadata of `checkpoint` specifies."""


class PricePolicy(NeuralPolicy[PriceNetwork], ABC):
    """An online agent that selects the valid action of minimum regret plus predicted prices."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._network = PackedPriceNetwork.from_arrays(checkpoint.arrays)

    @classmethod
    def get_extractor_class(cls, checkpoint: Checkpoint) -> type[AnyFeatureExtractor]:
        """Return the feature extractor class that `checkpoint` was trained with."""
        if checkpoint.metadata["has_queueing"]:
            return QueueingFeatureExtractor
        return Version1FeatureExtractor if has_version_1_features(checkpoint.metadata) else FeatureExtractor

    def start(self, context: Context, seeds: Array) -> Policy:
        """Return the policy for a batch of episodes in `context`. It is deterministic, so it ignores `seeds`."""
        self.require_network(context.network)
        self.require_same_queueing(context.network)
        statistics = None if context.demand else DemandStatistics.from_arrays(self.checkpoint.arrays)
        extractor = self.get_extractor_class(self.checkpoint)(context, statistics)
        neighbor_weights = extractor.neighbor_weights.astype(np.float32)
        state, slot_tracker = self._network.create_state(len(seeds)), SlotTracker()

        def select_actions(observations: Observations, masks: Array) -> Array:
            if (is_new_slot := slot_tracker.detect_new_slots(observations)) is not None:
                state[is_new_slot] = 0
            features, base_prices, regret, cloud_regret = extractor(observations)
            corrections = predict_corrections(self._network, features, neighbor_weights, state)
            return select_priced_actions(regret, cloud_regret, masks, (base_prices + corrections) * extractor.scale_ms)

        return select_actions
