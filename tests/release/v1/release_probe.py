from torch import nn


class Mean(nn.Module):
    def __init__(self, shape):
        super().__init__()
        self.linear = nn.Linear(shape.dim, shape.classes)

    def forward(self, tokens, keep):
        return self.linear((tokens * keep[..., None]).mean((1, 2)))
