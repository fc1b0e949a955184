"""The first paper's two learners in PyTorch: nn.LSTM, fused Adam and batched environments."""

import itertools
from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

from benchmarks.sides import Side, network_flops

HORIZON = 20
Memory = tuple[torch.Tensor, torch.Tensor] | None


class Network(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, learning_rate: float) -> None:
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(inputs, width), nn.ReLU())
        self.lstm = nn.LSTM(width, width)
        self.decoder = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, outputs))
        self.adam = torch.optim.Adam(self.parameters(), learning_rate, fused=True)

    def forward(self, inputs: torch.Tensor, memory: Memory = None) -> tuple[torch.Tensor, Memory]:
        hidden, memory = self.lstm(self.encoder(inputs), memory)
        return self.decoder(hidden), memory

    def apply_gradients(self, loss: torch.Tensor) -> None:
        self.adam.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(self.parameters(), 1.0, foreach=True)
        self.adam.step()


class Predictor:
    batch = 128

    def __init__(self) -> None:
        self.network = Network(2, 32, 1, 1e-4)

    def update(self) -> int:
        flips = (torch.rand(HORIZON, self.batch) < torch.rand(self.batch)).float()
        inputs = functional.pad(torch.stack([1 - flips, flips], -1)[:-1], (0, 0, 0, 0, 1, 0))
        logits = self.network(inputs)[0][..., 0]
        self.network.apply_gradients(functional.binary_cross_entropy_with_logits(logits, flips))
        return HORIZON * self.batch


class BanditPlayer:
    """One update for each batch of episodes, whose gradients stop every `unroll` steps."""

    batch, unroll, discount = 16, 5, 0.95

    def __init__(self) -> None:
        self.network = Network(3, 256, 3, 2.5e-5)  # Two logits and a value.

    def _reset(self) -> None:
        self.arms, self.inputs = torch.rand(self.batch, 2), torch.zeros(1, self.batch, 3)
        self.memory = (torch.zeros(1, self.batch, 256),) * 2

    @torch.no_grad()
    def _act(self) -> tuple[torch.Tensor, ...]:
        outputs, self.memory = self.network(self.inputs, self.memory)
        log_probs = outputs[0, :, :2].log_softmax(-1)
        action = torch.multinomial(log_probs.exp(), 1)
        reward = torch.bernoulli(self.arms.gather(1, action))
        self.inputs = torch.cat([1 - action, action, reward], -1)[None]
        return action, log_probs.gather(1, action)[:, 0], reward[:, 0]

    def update(self) -> int:
        self._reset()
        shown, memories, steps = [], [], []
        for _ in range(HORIZON):
            shown.append(self.inputs[0])
            memories.append(self.memory)
            steps.append(self._act())
        action, acted_log_prob, reward = map(torch.stack, zip(*steps, strict=True))
        # The unrolls run side by side, each from the memory that it was acted with.
        starts = [torch.cat(x, 1) for x in zip(*memories[:: self.unroll], strict=True)]
        outputs, _ = self.network(
            torch.cat(torch.stack(shown).split(self.unroll), 1), tuple(starts)
        )
        outputs = torch.cat(outputs.split(self.batch, 1))
        log_probs, values = outputs[..., :2].log_softmax(-1), outputs[..., 2]
        log_prob = log_probs.gather(2, action)[..., 0]

        with torch.no_grad():
            weight = (log_prob - acted_log_prob).exp().clamp(max=1.0)
            bootstrapped = functional.pad(values, (0, 0, 0, 1))
            errors = weight * (reward + self.discount * bootstrapped[1:] - bootstrapped[:-1])
            corrections = [torch.zeros(self.batch)]
            for t in reversed(range(HORIZON)):
                corrections.insert(0, errors[t] + self.discount * weight[t] * corrections[0])
            targets = bootstrapped + torch.stack(corrections)
            advantage = weight * (reward + self.discount * targets[1:] - values)
        entropy = -(log_probs.exp() * log_probs).sum(-1).mean()
        value_loss = 0.5 * functional.mse_loss(values, targets[:-1])
        self.network.apply_gradients(
            -(advantage * log_prob).mean() + 0.48 * value_loss - 0.003 * entropy
        )
        return HORIZON * self.batch


def _side(make: Callable[[], Predictor | BanditPlayer], seeds: int, updates: int) -> Side:
    on_gpu = torch.cuda.is_available()
    if on_gpu:
        torch.set_default_device("cuda")
    learners = [make() for _ in range(seeds)]
    turns = itertools.cycle(learners)

    def run() -> int:
        learner = next(turns)
        steps = sum(learner.update() for _ in range(updates))
        if on_gpu:
            torch.cuda.synchronize()
        return steps

    parameters = sum(x.numel() for x in learners[0].network.parameters())
    return Side(run, network_flops(parameters, acts=make is BanditPlayer))


def prediction(seeds: int) -> Side:
    return _side(Predictor, seeds, 20)


def bandit(seeds: int) -> Side:
    return _side(BanditPlayer, seeds, 2)
