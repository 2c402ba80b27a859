"""The batched `Simulator`, its numba reset, step and observation kernels, and the rollout loop."""
