"""A local search over the paths of sessions, for plans with queueing or with tight caches in several slots."""
