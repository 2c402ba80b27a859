"""The single and vectorized Gymnasium environments, and their PettingZoo and Stable-Baselines3 adapters."""
