"""What the examples with a PyTorch network share: timing a step, and the training loop."""

import copy
import timeit

import torch


def step_time(train_step, network, *batch):
    """Milliseconds for a training step of a copy: the best of three, after a warm-up."""
    network = copy.deepcopy(network)
    optimiser = torch.optim.Adam(network.parameters())
    times = timeit.repeat(lambda: train_step(network, optimiser, *batch), number=1, repeat=4)
    return 1e3 * min(times[1:])


def train_one_cycle(train_step, network, next_batch, steps, peak_rate):
    """Adam on a new batch at each step, with a learning rate that rises and falls once."""
    optimiser = torch.optim.Adam(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, peak_rate, total_steps=steps)
    for _ in range(steps):
        train_step(network, optimiser, *next_batch())
        schedule.step()
