"""The frozen benchmark suite: its tasks, scores, submission files, verification and leaderboard."""
