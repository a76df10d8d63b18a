"""Finds a decoder's parts, under the paths that they have in a checkpoint."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor
from torch.nn import Module

from .shard import describe

BLOCK = re.compile(r"layers\.\d+\.(self_attn|linear_attn|mlp|moe|block_sparse_moe)")
CLOSING = ("o_proj", "out_proj", "down_proj")
HEAD = "lm_head"
# A layer's norms: before and after its attention, and then before and after its MLP.
NORMS = ("input", None, "post_attention", None)
WITH_POST_NORMS = ("input", "post_attention", "pre_feedforward", "post_feedforward")


@dataclass
class Block:
    """One attention, DeltaNet or MLP module, or a block of experts, whose path ends in `moe`."""

    path: str
    module: Module
    norm: Module | None
    # The row-parallel projection that ends the block.
    closing: Module | None
    # The norm on its sum, in a model that has those.
    post_norm: Module | None

    @property
    def layer(self) -> int:
        return int(self.path.split(".")[-2])

    @property
    def is_mlp(self) -> bool:
        return self.path.endswith((".mlp", ".moe"))


@dataclass
class Sites:
    decoder: Module
    embed_path: str
    embed: Module
    blocks: list[Block]
    final_norm: Module | None
    head: Module | None

    def first_weight(self) -> Tensor:
        """It has the model's device, and its last dimension is the hidden size. A later stage of a
        pipeline has no embedding, and begins with a norm."""
        modules = filter(None, [self.embed, self.blocks[0].norm])
        return next(weight for module in modules for weight in module.parameters())

    def attention(self) -> list[Block]:
        return [block for block in self.blocks if block.path.endswith(".self_attn")]

    def shards(self) -> dict[str, dict[str, int]]:
        """This rank's part of the vocabulary, and of each closing projection's input columns."""
        found = {block.path: describe(block.closing, 1) for block in self.blocks}
        for block in self.blocks:
            if (shard := found[block.path]) and getattr(block.closing, "bias", None) is not None:
                shard["bias"] = True
        found |= {self.embed_path: describe(self.embed, 0), HEAD: describe(self.head, 0)}
        return {path: shard for path, shard in found.items() if shard is not None}


def find(model: Module, names: Mapping[str, str]) -> Sites:
    modules = {
        ".".join(names.get(word, word) for word in path.split(".")): module
        # An LM head may be the same module as the embedding.
        for path, module in model.named_modules(remove_duplicate=False)
    }

    def named(name: str) -> str | None:
        return next((path for path in modules if path.split(".")[-1] == name), None)

    def block(path: str) -> Block:
        layer, _, kind = path.rpartition(".")
        order = WITH_POST_NORMS if f"{layer}.{WITH_POST_NORMS[2]}_layernorm" in modules else NORMS
        own = order[:2] if kind in ("self_attn", "linear_attn") else order[2:]
        norm, after = (modules.get(f"{layer}.{it}_layernorm") for it in own)
        if kind.endswith("moe") or (kind == "mlp" and f"{path}.experts" in modules):
            return Block(f"{layer}.moe", modules[path], norm, None, after)
        closing = (modules[at] for name in CLOSING if (at := f"{path}.{name}") in modules)
        return Block(path, modules[path], norm, next(closing, None), after)

    embed, head = named("embed_tokens"), named(HEAD)
    # A vision tower has layers too, so only those under the embedding's parent module count.
    prefix = (embed or "").removesuffix("embed_tokens")
    blocks = [
        block(path)
        for path in modules
        if path.startswith(prefix) and BLOCK.fullmatch(path.removeprefix(prefix))
    ]
    if embed is None or not blocks:
        raise ValueError(
            f"{type(model).__name__} has no `embed_tokens` with `layers.N.self_attn` or "
            '`layers.N.mlp` beside it; map its names, as in names={"feed_forward": "mlp"}'
        )
    decoder, final_norm = modules[prefix.rstrip(".")], modules.get(f"{prefix}norm")
    return Sites(
        decoder, embed, modules[embed], blocks, final_norm, modules[head] if head else None
    )
