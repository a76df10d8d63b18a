"""Estimates the room that a recording takes, on disk and in the memory of the engine's device."""

from dataclasses import replace

from .budget import Limits
from .sites import Sites
from .sketch import SKETCH_BYTES, TOP_LOGITS
from .step import GPU_BATCH

# A generated token has a `step` and a `sampled` record, and dropped records may add a quarter.
JOURNAL_BYTES_PER_TOKEN = 512
LAYOUT_BYTES_PER_BLOCK = 2048
# The first records differ a little between ranks, so their size is rounded up in these steps.
HEADER_STEP = 4096


def of_largest_stage(sites: Sites, layers: int | None) -> Sites:
    """Sites that take as much room as those of a stage with this many `layers`. All stages must
    count alike, or their budgets would keep different requests."""
    if layers is None:
        return sites
    # A stage may begin anywhere in a hybrid's pattern of layers, so each counts as the widest.
    shards, mixers = sites.shards(), sites.attention() or sites.blocks[:1]
    kinds = [mixers, [it for it in sites.blocks if it.is_mlp]]
    widest = [max(it, key=lambda it: shards.get(it.path, {}).get("width", 0)) for it in kinds]
    return replace(sites, blocks=layers * widest)


def shape(sites: Sites) -> tuple[int, int, list[int]]:
    """The bytes of an element, the hidden size, and this rank's width of each block."""
    weight, shards = sites.first_weight(), sites.shards()
    widths = [shards.get(it.path, {}).get("width", weight.shape[-1]) for it in sites.blocks]
    return weight.element_size(), weight.shape[-1], widths


def row_bytes(sites: Sites, world: int) -> int:
    """An upper bound on one token's tensors, which is the same for ranks with equal shards."""
    size, hidden, widths = shape(sites)
    whole = 2 if sites.blocks[0].post_norm is None else 3
    total = -(-(len(sites.blocks) + 1) // world) * whole * hidden * size
    for block, width in zip(sites.blocks, widths, strict=True):
        pieces = 4 * (width // 16 + 40)
        total += (2 + whole) * SKETCH_BYTES + pieces + (0 if block.is_mlp else width * size)
    return total + 5 * SKETCH_BYTES + 8 * TOP_LOGITS


def cache_row_bytes(sites: Sites, widths: tuple[int, int]) -> int:
    """The same for a recording of the KV cache, given the `widths` of a rank's keys and values."""
    size, hidden, _ = shape(sites)
    return (sum(widths) * len(sites.attention()) + hidden) * size + 8 * TOP_LOGITS


def fixed_bytes(sites: Sites, header_bytes: int) -> int:
    """An upper bound on what a rank's journal takes without any token."""
    layouts = LAYOUT_BYTES_PER_BLOCK * (len(sites.blocks) + 1)
    return (header_bytes // HEADER_STEP + 1) * HEADER_STEP + layouts


def capacity(limits: Limits, sites: Sites, world: int, header_bytes: int, page_bytes: int) -> int:
    """How many tokens a recording may hold."""
    fixed, each = fixed_bytes(sites, header_bytes), page_bytes + JOURNAL_BYTES_PER_TOKEN
    return max(0, min(limits.max_tokens, (limits.max_bytes // world - fixed) // each))


def device_bytes(sites: Sites, tokens: int, logits: int) -> int:
    """An upper bound on what the tap allocates on a GPU, in a step that records this many tokens
    and this many logits."""
    size, hidden, widths = shape(sites)
    # A block has a closing input, a partial, an output and a sum, and the next norm two tensors.
    copies = tokens * (max(widths) + 6 * hidden) * size + 4 * logits
    # These are the tensors that wait, the buffer for sketches, and one slab of `Pieces`.
    return copies + GPU_BATCH * (size + 8 + 4)
