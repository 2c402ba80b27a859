"""The features, neural networks, rollout buffers and training loop that the built-in learners share."""
