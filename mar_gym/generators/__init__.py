"""Random generators of episodes. An episode is a pure function of its split, seed and index."""
