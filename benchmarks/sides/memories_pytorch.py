"""The same transformer in PyTorch, with its fused attention and fused Adam."""

from typing import Any

import torch
from torch import nn
from torch.nn import functional

from benchmarks.sides import Side
from benchmarks.sides.memories import BATCH, HEADS, HIDDEN, LAYERS, SYMBOLS, WIDTH

_SIZE = WIDTH // HEADS


class Block(nn.Module):
    def __init__(self, length: int, rotary: bool) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)
        self.query_key_value, self.merge = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.gate, self.up = (nn.Linear(WIDTH, HIDDEN, bias=False) for _ in range(2))
        self.down = nn.Linear(HIDDEN, WIDTH, bias=False)
        steps = torch.arange(length)
        angles = steps[:, None] * 10_000.0 ** (-torch.arange(0, _SIZE, 2) / _SIZE)
        self.turns = torch.polar(torch.ones_like(angles), angles)
        self.age = steps[:, None] - steps
        self.age_bias = None if rotary else nn.Parameter(torch.zeros(HEADS, length))

    def turned(self, x: torch.Tensor) -> torch.Tensor:
        pairs = torch.view_as_complex(x.unflatten(-1, (-1, 2)))
        return torch.view_as_real(pairs * self.turns).flatten(-2)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        projected = self.query_key_value(self.attention_norm(x)).unflatten(-1, (3, HEADS, _SIZE))
        query, key, value = projected.permute(2, 0, 3, 1, 4)
        attend = functional.scaled_dot_product_attention
        if self.age_bias is None:
            attended = attend(self.turned(query), self.turned(key), value, is_causal=True)
        else:
            bias = self.age_bias[:, self.age.clamp(min=0)].masked_fill(self.age < 0, -torch.inf)
            attended = attend(query, key, value, bias[None])
        x = x + self.merge(attended.transpose(1, 2).flatten(-2))
        normed = self.mlp_norm(x)
        return x + self.down(functional.silu(self.gate(normed)) * self.up(normed))


def transformer(length: int, positions: str = "learnt", **_: Any) -> Side:
    encoder = nn.Sequential(nn.Linear(SYMBOLS, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WIDTH))
    blocks = (Block(length, positions == "rotary") for _ in range(LAYERS))
    decoder = nn.RMSNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, SYMBOLS)
    network = nn.Sequential(*blocks, *decoder)
    parameters = [*encoder.parameters(), *network.parameters()]
    adam = torch.optim.Adam(parameters, 1e-3, fused=True)
    symbols = torch.randint(SYMBOLS, (BATCH, length + 1))

    def run() -> int:
        logits = network(functional.embedding(symbols[:, :-1], encoder(torch.eye(SYMBOLS))))
        adam.zero_grad()
        functional.cross_entropy(logits.flatten(0, 1), symbols[:, 1:].flatten()).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0, foreach=True)
        adam.step()
        return BATCH * length

    return Side(run)
