"""Train an LSTM, compare it with other agents on a real network, and log the results to TensorBoard."""

import mar_gym
from mar_gym.benchmarks import evaluate

world = mar_gym.make_world("congested", topology="sndlib/nobel-eu")
agents = ["optim", "price", "lstm-masked", "greedy", "cfs"]
print(evaluate(agents, world, options={"lstm": {"episodes": 500, "epochs": 10}}, out="runs/compare"))
print("To view the results, run: tensorboard --logdir runs/compare/tensorboard")
