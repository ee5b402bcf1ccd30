"""M2-CLIP (Wang et al., AAAI 2024): adapters over time and over frame differences, also trained against class names."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from tmask_cache.finetune.networks.adapted import OVER_SPACE, OVER_TIME, Adapted, ConvolutionAdapter, GeluAdapter
from tmask_cache.finetune.networks.base import Start, linear_head
from tmask_cache.finetune.networks.frozen import FrozenLinear
from tmask_cache.finetune.networks.text import TextTower, as_words, cosine_logits


class M2Clip(Adapted):
    """Its logits are the linear head's. The text side shapes the adapters through `extra_loss`."""

    couples_clips = True
    names: Tensor

    def __init__(self, start: Start, classes: Sequence[str]) -> None:
        super().__init__(start, classes)
        dim, side = self.tower.dim, start.loaded.text
        self.time = nn.ModuleList(ConvolutionAdapter(dim, OVER_TIME) for _ in self.tower.blocks)
        self.change = nn.ModuleList(ConvolutionAdapter(dim, OVER_SPACE) for _ in self.tower.blocks)
        self.project, self._scale = FrozenLinear(side.image_projection), side.scale
        self.projected_time = ConvolutionAdapter(len(side.image_projection), OVER_TIME)
        self.classifier = linear_head(dim, len(classes))

        # Nothing trains before the text's adapter, so all that comes before it runs once.
        text = TextTower(side, [f"A video of {as_words(name)}" for name in classes])
        self.register_buffer("names", text.before_last_mlp(), persistent=False)
        width = self.names.shape[1]
        self.text_adapter, self.text_ending = GeluAdapter(width, 3 * width // 4), text.ending
        self._awaiting_loss: Tensor | None = None

    def features(self, pixels: Tensor) -> Tensor:
        tokens = self.cls_tokens(pixels)
        self._awaiting_loss = tokens if self.training else None
        return self.tower.norm(tokens.mean(1))

    def adapted_block(self, stream: Tensor, number: int, last: bool) -> Tensor:
        block, first, side = self.tower.blocks[number], self.tower.first_patch, self.tower.side
        stream = (stream[:, :, :1] if last else stream) + block.attention(stream, cls_only=last)
        added = self.time[number](stream)
        if not last:  # There it would change patches that nothing reads any more.
            patches = stream[:, :, first:]
            changes = patches.diff(dim=1, prepend=patches[:, :1]).view(-1, side, side, self.tower.dim)
            added = added + F.pad(self.change[number](changes).reshape(patches.shape), (0, 0, first, 0))
        stream = stream + added
        return stream + block.mlp(block.norm2(stream))

    def name_logits(self, cls_tokens: Tensor) -> Tensor:
        """[clips, classes]."""
        frames = self.project(self.tower.norm(cls_tokens))[:, :, None]
        videos = (frames + self.projected_time(frames)).mean((1, 2))
        return cosine_logits(videos, self.text_ending(self.names + self.text_adapter(self.names)), self._scale)

    def extra_loss(self, labels: Tensor) -> Tensor:
        """The mean of the cross-entropy over class names and a contrastive loss, whose positives share a label."""
        assert self._awaiting_loss is not None
        logits, self._awaiting_loss = self.name_logits(self._awaiting_loss), None
        pairs, positives = logits[:, labels], F.normalize((labels[:, None] == labels).float(), p=1)
        contrastive = sum(F.cross_entropy(way, positives, reduction="none") for way in (pairs, pairs.T)) / 2
        return (contrastive + F.cross_entropy(logits, labels, reduction="none")) / 2

    def rate_factor(self, name: str) -> float:
        return 0.5 if name.startswith("text_adapter") else 1.0

    def token_bytes(self, itemsize: int) -> tuple[float, float, float]:
        dim, (attention, mlp) = self.tower.dim, self.tower.blocks[0].token_bytes(itemsize)
        adapters = 2 * 2 * itemsize * dim
        return adapters + mlp, attention + adapters + mlp, (4 + 2 * itemsize) * dim
