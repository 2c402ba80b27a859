"""The evaluation pipeline: agent resolution, episode selection, training jobs, rollouts and metric computation."""
