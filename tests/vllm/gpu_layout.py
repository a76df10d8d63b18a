"""Stores rows with the kernel of vLLM's Triton back end, and reads them back as the tap does.

It runs in vLLM's environment under Triton's interpreter, and prints each order that it has tried.
"""

from types import SimpleNamespace

import torch
from tpgate_tap.paged_cache import PagedCache
from tpgate_tap.vllm_cache import Context
from vllm.v1.attention.backends.triton_attn import TritonAttentionImpl
from vllm.v1.worker.block_table import BlockTable

SIZES = {"L": 2, "B": 5, "H": 2, "N": 16, "C": 64}
IMPL = SimpleNamespace(
    attn_type="decoder", _is_per_token_head_quant=False, head_size=32, kv_cache_dtype="auto"
)
LAYER = SimpleNamespace(_k_scale=torch.ones(1), _v_scale=torch.ones(1))


def store(cache, keys, values, slots):
    by_head = (it.half().view(len(it), SIZES["H"], -1) for it in (keys, values))
    TritonAttentionImpl.do_kv_cache_update(IMPL, LAYER, *by_head, cache, slots)


def round_trip(order):
    """`order` is that of layers, blocks, heads, tokens and channels in memory."""
    memory = torch.randn([SIZES[it] for it in order], dtype=torch.float16)
    layers, before = list(memory.permute([order.index(it) for it in SIZES])), memory.clone()
    paged = PagedCache(layers, (64, 64), lambda *rows: store(layers[0], *rows, torch.arange(16)))
    assert torch.equal(memory, before)
    slots = torch.tensor([17, 18, 79, 32, 5])
    rows = torch.randn(paged.shape(len(slots)), dtype=torch.float16)
    for layer, own in zip(layers, rows, strict=True):
        store(layer, *own, slots)
    assert torch.equal(paged.gather(slots[None], torch.empty_like(rows)), rows)
    print(order)


def slots_of_each_rank(ranks, turn):
    """With context parallelism, the tap must find each token where vLLM's own kernel puts it."""
    table, blocks = BlockTable(16, 1, 3, 256, False, torch.device("cpu"), turn), [7, 2, 5]
    table.append_row(blocks, 0)
    table.commit_block_table(1)
    count = 40 * ranks
    for rank in range(ranks):
        table.dcp_world_size, table.dcp_rank = ranks, rank
        table.compute_slot_mapping(1, torch.tensor([0, count]).int(), torch.arange(count))
        own = Context(ranks, rank, turn).slots(blocks, 16 * ranks, 0, count)
        assert own.tolist() == table.slot_mapping.gpu[:count].tolist()
    print(ranks, "ranks")


if __name__ == "__main__":
    # The kernel's launcher asks for this only to choose the size of a tile.
    torch.cuda.get_device_capability = lambda _device: (9, 0)
    for order in ("LBHNC", "LBNHC", "BLHNC", "BLNHC"):
        round_trip(order)
    slots_of_each_rank(2, 1)
    slots_of_each_rank(4, 8)
