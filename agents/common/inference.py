"""The forward pass of a `PriceNetwork` as one kernel, which keeps each episode's activations in the CPU's cache."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mar_gym.agents.common.dense_layer import LINEAR, RELU, TILE_COLUMNS, apply_dense_layer
from mar_gym.agents.common.features import CACHE_DEMAND_FEATURE, COMPUTE_MIGRATION_FEATURE, STORAGE_MIGRATION_FEATURE
from mar_gym.common.arrays import Array
from mar_gym.common.jit import inline_kernel, kernel


class PackedPriceNetwork(NamedTuple):
    """The weights of a `PriceNetwork` as [inputs, outputs] matrices, zero-padded to the hidden size H of the kernel.

    Attributes:
        encode: [F, H].
        encode_bias: [M, H] including each EC's embedding, or [1, H] without embeddings.
        lstm: [2H, 4H] from the input and the previous output to the gates, or [0, 4H] without an LSTM.
        lstm_bias: [1, 4H].
        spread: [H, H].
        layers: [L, 2H, H] the message-passing layers.
        layer_biases: [L, 1, H], of which the first includes the bias of `spread`.
        head: [H, `TILE_COLUMNS`].
        head_bias: [1, `TILE_COLUMNS`].
    """

    encode: Array
    encode_bias: Array
    lstm: Array
    lstm_bias: Array
    spread: Array
    layers: Array
    layer_biases: Array
    head: Array
    head_bias: Array

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> PackedPriceNetwork:
        """Pack the state dict `arrays` of a `PriceNetwork`."""
        hidden_size = len(arrays["encode.bias"])
        padded_size = -(-hidden_size // TILE_COLUMNS) * TILE_COLUMNS

        def pad_axis(array: Array, axis: int) -> Array:
            """Pad each block of `hidden_size` entries along `axis` of the matrix `array`."""
            indices = np.arange(array.shape[axis])
            padded = np.zeros((len(indices) // hidden_size * padded_size, array.shape[1 - axis]), np.float32)
            padded[indices // hidden_size * padded_size + indices % hidden_size] = array.swapaxes(0, axis)
            return np.ascontiguousarray(padded.swapaxes(0, axis))

        def pack_weights(weights: Array) -> Array:
            return pad_axis(pad_axis(weights.T, 0), 1)

        def pack_bias(bias: Array) -> Array:
            return pad_axis(np.atleast_2d(bias), 1)

        lstm, lstm_bias = np.zeros((4 * hidden_size, 0)), np.zeros(4 * hidden_size)
        if "lstm.weight_ih_l0" in arrays:
            lstm = np.hstack([arrays["lstm.weight_ih_l0"], arrays["lstm.weight_hh_l0"]])
            lstm_bias = arrays["lstm.bias_ih_l0"] + arrays["lstm.bias_hh_l0"]
        further = [f"further.{index}" for index in range(len(arrays)) if f"further.{index}.bias" in arrays]
        biases = [arrays["mix.bias"] + arrays["spread.bias"], *(arrays[f"{name}.bias"] for name in further)]
        head, head_bias = np.zeros((padded_size, TILE_COLUMNS), np.float32), np.zeros((1, TILE_COLUMNS), np.float32)
        output_count = len(arrays["head.bias"])
        head[:hidden_size, :output_count], head_bias[0, :output_count] = arrays["head.weight"].T, arrays["head.bias"]
        return cls(
            pad_axis(arrays["encode.weight"].T, 1),
            pack_bias(arrays["encode.bias"] + arrays.get("identity", 0)),
            pack_weights(lstm),
            pack_bias(lstm_bias),
            pack_weights(arrays["spread.weight"]),
            np.stack([pack_weights(arrays[f"{name}.weight"]) for name in ("mix", *further)]),
            np.stack([pack_bias(bias) for bias in biases]),
            head,
            head_bias,
        )

    def create_state(self, episode_count: int) -> Array:
        """Return the initial [`episode_count`, 2, H] output and cell state of the LSTM."""
        return np.zeros((episode_count, 2, len(self.spread)), np.float32)


@kernel
def predict_corrections(network: PackedPriceNetwork, features: Array, neighbor_weights: Array, state: Array) -> Array:
    """Return the [B, M, 3] price corrections of `network` for one step, and update the LSTM's `state` in place.

    `features` is [B, M, F] and `neighbor_weights` is [M, M]. Both must be float32.
    """
    episode_count, ec_count, size = len(features), len(neighbor_weights), len(network.spread)
    if len(network.lstm) and len(state) != episode_count:
        raise ValueError("state must have one row per episode in features, got", len(state), episode_count)
    corrections = np.empty((episode_count, ec_count, 3), np.float32)
    # Each layer's input is two vectors side by side, so that it needs no concatenation.
    messages, lstm_inputs = np.empty((ec_count, 2 * size), np.float32), np.empty((1, 2 * size), np.float32)
    update, head = np.empty((ec_count, size), np.float32), np.empty((ec_count, TILE_COLUMNS), np.float32)
    gates, summary = np.empty((1, 4 * size), np.float32), np.empty((1, size), np.float32)
    mean_weights, zero = np.full((1, ec_count), 1 / ec_count, np.float32), np.zeros((1, size), np.float32)
    hidden, neighbors, pooled = messages[:, :size], messages[:, size:], lstm_inputs[:, :size]
    for b in range(episode_count):
        apply_dense_layer(features[b], network.encode, network.encode_bias, RELU, hidden)
        apply_dense_layer(mean_weights, hidden, zero, LINEAR, pooled)
        if len(network.lstm):
            for k in range(size):
                lstm_inputs[0, size + k] = state[b, 0, k]
            apply_dense_layer(lstm_inputs, network.lstm, network.lstm_bias, LINEAR, gates)
            _update_lstm_state(gates[0], state[b])
            for k in range(size):
                pooled[0, k] += state[b, 0, k]
        apply_dense_layer(pooled, network.spread, network.layer_biases[0], LINEAR, summary)
        for layer in range(len(network.layers)):
            bias = network.layer_biases[layer] if layer else summary
            apply_dense_layer(neighbor_weights, hidden, zero, LINEAR, neighbors)
            apply_dense_layer(messages, network.layers[layer], bias, RELU, update)
            for ec in range(ec_count):
                for k in range(np.uint64(size)):
                    messages[ec, k] = messages[ec, k] + update[ec, k] if layer else update[ec, k]
        apply_dense_layer(hidden, network.head, network.head_bias, LINEAR, head)
        for ec in range(ec_count):
            outputs, inputs = head[ec], features[b, ec]
            storage = outputs[0] + outputs[1] + outputs[2] * inputs[CACHE_DEMAND_FEATURE]
            # The weights of migration are 0 in a network that has none.
            corrections[b, ec, 0] = outputs[0] + outputs[4] * inputs[COMPUTE_MIGRATION_FEATURE]
            corrections[b, ec, 1] = storage + outputs[5] * inputs[STORAGE_MIGRATION_FEATURE]
            corrections[b, ec, 2] = outputs[3]
    return corrections


@inline_kernel
def _update_lstm_state(gates: Array, state: Array) -> None:
    """Update the [2, H] output and cell `state` from the [4H] input, forget, cell and output `gates`."""
    size, one = state.shape[1], np.float32(1)
    for k in range(size):
        retained = state[1, k] / (one + np.exp(-gates[size + k]))
        state[1, k] = retained + np.tanh(gates[2 * size + k]) / (one + np.exp(-gates[k]))
        state[0, k] = np.tanh(state[1, k]) / (one + np.exp(-gates[3 * size + k]))
