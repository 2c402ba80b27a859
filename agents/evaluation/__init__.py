"""Running agents on episodes: the rollouts, their records, and the jobs that distribute and cache them."""
