"""A few training steps of a small model, labelled by pipeline stage. It has no graphlog in it."""

import torch
from torch import nn
from torch.fx.traceback import annotate


class Rotary(nn.Module):
    def forward(self, q, angle):
        q[..., :8] = q[..., :8] * angle.cos()
        return q


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(512)
        self.proj = nn.Linear(512, 512)
        self.rope = Rotary()

    def forward(self, x, angle):
        q = self.proj(self.norm(x))
        return x + self.rope(q, angle).relu()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(Block() for _ in range(4))

    def forward(self, x, angle):
        for index, layer in enumerate(self.layers):
            with annotate({"stage": index // 2}):
                x = layer(x, angle)
        return x


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Model()
    compiled = torch.compile(model, backend="aot_eager")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    x, angle = torch.randn(512, 512), torch.rand(8)
    for _ in range(8):
        loss = compiled(x, angle).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    print(f"loss {loss.item():.3f}")
