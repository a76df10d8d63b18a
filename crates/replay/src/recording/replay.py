"""Computes one site of a model again, and compares it with what an engine recorded there.

Run it beside site.json and site.safetensors. It needs only PyTorch, and computes in fp32 without
quantising any activation. It exits 1 if the difference shows, 0 if not, and 2 if it cannot tell.
"""

import json
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

HERE = Path(__file__).parent
S = json.loads((HERE / "site.json").read_text())
# A step's name, a rank, and each token's relative error and factor, which is 0.01 for 1% too much.
Steps = Iterator[tuple[str, int, Tensor, Tensor]]


def load() -> dict[str, Tensor]:
    data = bytearray((HERE / "site.safetensors").read_bytes())
    end, tensors = 8 + int.from_bytes(data[:8], "little"), {}
    for name, it in json.loads(data[8:end]).items():
        dtype = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}[it["dtype"]]
        (rows, cols), first = it["shape"], end + it["data_offsets"][0]
        stored = torch.frombuffer(data, dtype=dtype, count=rows * cols, offset=first)
        tensors[name] = stored.view(rows, cols).float()
    for name in [it.removesuffix(".lora_a") for it in tensors if it.endswith(".lora_a")]:
        tensors[name] = tensors[name] + tensors[f"{name}.lora_b"] @ tensors[f"{name}.lora_a"]
    return tensors


T = load()


def norm(x: Tensor, name: str, offset: float = S["norm_offset"], eps: float = S["eps"]) -> Tensor:
    if name not in T:
        return x
    weight = T[name].flatten() + offset
    heads = x.unflatten(-1, (-1, len(weight)))
    return functional.rms_norm(heads, [len(weight)], weight, eps).flatten(-2)


def bias(name: str) -> Tensor:
    return T.get(name, torch.zeros(1)).flatten()


def linear(x: Tensor, name: str) -> Tensor:
    return x @ T[name].T + bias(f"{name}.bias")


def capped(x: Tensor, cap: float | None) -> Tensor:
    return cap * (x / cap).tanh() if cap else x


def mlp(x: Tensor, block: str) -> Tensor:
    gate, up = linear(x, f"{block}.gate_proj"), linear(x, f"{block}.up_proj")
    if S["activation"] == "silu":
        return functional.silu(gate) * up
    if S["activation"] == "gelu":
        return functional.gelu(gate, approximate="tanh") * up
    alpha, limit = map(float, S["activation"]["clamped_swiglu"].values())
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * gate * (alpha * gate).sigmoid()


def rope(heads: Tensor) -> Tensor:
    cos, sin = T["cos_sin"][-len(heads) :, None].chunk(2, -1)
    a, b, rest = heads.tensor_split([cos.shape[2], 2 * cos.shape[2]], 2)
    return torch.cat([a * cos - b * sin, b * cos + a * sin, rest], 2)


def in_halves(x: Tensor) -> Tensor:
    """Puts the first of every rotated pair before the second of any."""
    is_interleaved = S["latent"] and S["latent"]["is_interleaved"]
    return torch.cat([x[..., ::2], x[..., 1::2]], -1) if is_interleaved else x


def compress(x: Tensor, block: str) -> tuple[Tensor, Tensor]:
    """The key that all heads share, before rope, and the latent vector."""
    latent, key = linear(x, f"{block}.kv_a_proj_with_mqa").tensor_split([S["latent"]["kv_rank"]], 1)
    return in_halves(key), norm(latent, f"{block}.latent_norm", eps=1e-6)


def latent_heads(x: Tensor, block: str) -> tuple[Tensor, Tensor, Tensor]:
    nope, rotated = S["latent"]["nope_dim"], S["latent"]["rope_dim"]
    if S["latent"]["query_rank"]:
        low = norm(linear(x, f"{block}.q_a_proj"), f"{block}.q_norm", eps=1e-6)
    q = (
        linear(low, f"{block}.q_b_proj")
        if S["latent"]["query_rank"]
        else linear(x, f"{block}.q_proj")
    )
    q, (key, latent) = q.unflatten(1, (-1, nope + rotated)), compress(x, block)
    key = T["keys"][:, None] if "keys" in T else rope(key[:, None])
    own = linear(T.get("values", latent), f"{block}.kv_b_proj").unflatten(1, (q.shape[1], -1))
    k = torch.cat([key.expand(-1, q.shape[1], -1), own[..., :nope]], 2)
    return torch.cat([rope(in_halves(q[..., nope:])), q[..., :nope]], 2), k, own[..., nope:]


def attention(x: Tensor, block: str) -> Tensor:
    def heads(name: str) -> Tensor:
        return norm(
            linear(x, f"{block}.{name}_proj").unflatten(1, (-1, dim)), f"{block}.{name}_norm"
        )

    gate, dim = torch.ones(1), S["head_dim"]
    if S["latent"]:
        q, k, v = latent_heads(x, block)
    else:
        q = linear(x, f"{block}.q_proj").unflatten(1, (-1, dim))
        if q[0].numel() > T[f"{block}.out"].shape[1]:
            q, gate = q[:, ::2], q[:, 1::2].flatten(1).sigmoid()
        q = rope(norm(q, f"{block}.q_norm"))
        k = T["keys"].unflatten(1, (-1, dim)) if "keys" in T else rope(heads("k"))
        v = T["values"].unflatten(1, (-1, dim)) if "values" in T else heads("v")
    age = torch.arange(len(k) - len(q), len(k))[:, None] - torch.arange(len(k))
    unseen, outputs = (age < 0) | (age >= (S["window"] or len(k))), []
    sinks = T.get(f"{block}.sinks", torch.full((q.shape[1], 1), -math.inf))
    for head, sink in enumerate(sinks):
        shared = head * k.shape[1] // q.shape[1]
        scores = capped(q[:, head] @ k[:, shared].T * S["softmax_scale"], S["attention_cap"])
        scores = torch.cat([scores.masked_fill(unseen, -math.inf), sink.expand(len(q), 1)], 1)
        outputs.append(scores.softmax(1)[:, :-1] @ v[:, shared])
    return torch.cat(outputs, 1) * gate


def deltanet(x: Tensor, block: str) -> Tensor:
    sizes, conv = S["deltanet"], T[f"{block}.conv1d"]
    padded = functional.pad(linear(x, f"{block}.in_proj_qkv").T, (conv.shape[1] - 1, 0))
    mixed = functional.silu(functional.conv1d(padded, conv[:, None], groups=len(conv))).T
    width, heads, dim = (
        sizes["key_heads"] * sizes["key_dim"],
        sizes["value_heads"],
        sizes["key_dim"],
    )
    q, k, v = mixed.tensor_split([width, 2 * width], 1)
    q, k = (
        it.unflatten(1, (-1, dim)).repeat_interleave(heads // sizes["key_heads"], 1)
        for it in (q, k)
    )
    q, k = (it * (it.square().sum(2, True) + 1e-6).rsqrt() for it in (q, k))
    rate = functional.softplus(linear(x, f"{block}.in_proj_a") + T[f"{block}.dt_bias"].T)
    decay, beta = (
        (-T[f"{block}.a_log"].T.exp() * rate).exp(),
        linear(x, f"{block}.in_proj_b").sigmoid(),
    )
    state, rows = torch.zeros(heads, dim, sizes["value_dim"]), []
    for at, value in enumerate(v.unflatten(1, (heads, -1))):
        state = state * decay[at, :, None, None]
        change = (value - (k[at, :, :, None] * state).sum(1)) * beta[at, :, None]
        state = state + k[at, :, :, None] * change[:, None]
        rows.append((q[at, :, :, None] * state).sum(1).flatten() * dim**-0.5)
    return norm(torch.stack(rows), f"{block}.head_norm", 0) * functional.silu(
        linear(x, f"{block}.in_proj_z")
    )


def moe(x: Tensor, block: str) -> list[Tensor]:
    """Each rank's partial. If it is not known how they divide the experts, the first has all."""
    experts, how, world = S["moe"]["experts"], S["expert_sharding"], S["world"]
    raw, lean = linear(x, f"{block}.router"), bias(f"{block}.router_bias")
    odds = scores = (raw + lean).softmax(1)
    if rule := S["moe"].get("grouped"):
        odds, groups = raw.sigmoid(), (raw.sigmoid() + lean).unflatten(1, (rule["groups"], -1))
        places = groups.topk(2).values.sum(2).argsort(descending=True).argsort()
        scores = groups.where(places[..., None] < rule["top_groups"], -math.inf).flatten(1)
    chosen = scores.topk(S["moe"]["top_k"]).indices
    odds = odds.gather(1, chosen)
    odds = odds / odds.sum(1, True) if S["moe"]["renormalise"] else odds
    odds = odds * rule["factor"] if rule else odds
    weights = {str(it): (odds * (chosen == it)).sum(1) for it in range(experts)}
    if f"{block}.shared_gate" in T:
        weights["shared"] = linear(x, f"{block}.shared_gate").sigmoid()[:, 0]
    elif f"{block}.shared.out" in T:
        weights["shared"] = torch.ones(len(x))
    in_order = [
        rank for rank, own in enumerate(torch.arange(experts).tensor_split(world)) for _ in own
    ]
    partials = torch.zeros(world, *x.shape)
    for at, (name, weight) in enumerate(weights.items()):
        rows, ranks = weight > 0, [0] if how == "unknown" else list(range(world))
        if name != "shared" and how in ("in_order", "round_robin"):
            ranks = [in_order[at] if how == "in_order" else at % world]
        inner = (mlp(x[rows], f"{block}.{name}") * weight[rows, None]).tensor_split(len(ranks), 1)
        for rank, own, down in zip(
            ranks, inner, T[f"{block}.{name}.out"].tensor_split(len(ranks), 1), strict=True
        ):
            partials[rank, rows] += own @ down.T
        partials[ranks[0], rows] += weight[rows, None] * bias(f"{block}.{name}.out.bias")
    return list(partials)


def compare(got: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    size = expected.norm(dim=1)
    return (got - expected).norm(dim=1) / size, (got * expected).sum(1) / size**2 - 1


def compare_sketch(got: Tensor, expected: Tensor) -> tuple[Tensor, Tensor]:
    """A sketch is a row's product with `projection`, and then its norm, or -1 if it is absent."""
    size = expected.norm(dim=1)
    error = (got[:, :-1] - expected @ T["projection"][: expected.shape[1]]).norm(dim=1) / size
    factor = ((got[:, -1] / size) ** 2 - 1 - error**2) / 2
    return error.where(got[:, -1] != -1, -1), factor


def logits(block: str) -> Steps:
    whole = capped(T["input"] @ T[f"{block}.out"].T * S["logits_multiplier"], S["logits_cap"])
    for rank, (first, end) in enumerate(S["blocks"][0]["columns"]):
        yield "partial", rank, *compare_sketch(T[f"rank{rank}.partial"], whole[:, first:end])
        yield "sum", rank, *compare_sketch(T[f"rank{rank}.result"], whole)


def eager() -> Steps:
    """Every step starts from the input that the engine really had."""
    (block, op, columns), x, count = S["blocks"][0].values(), T["input"], len(T["residual"])
    for rank in range(S["world"]):
        yield (
            "norm",
            rank,
            *compare_sketch(T[f"rank{rank}.input"], norm(T["residual"], f"{block}.norm")),
        )
    if op == "logits":
        yield from globals()[op](block)
        return
    inner, added = globals()[op](x, block), bias(f"{block}.out.bias")
    recorded, terms = [T[f"rank{rank}.partial"] for rank in range(S["world"])], {}
    for rank, (first, end) in enumerate(columns if op != "moe" else []):
        heads = own = inner[-count:, first:end]
        if (got := T.get(f"rank{rank}.heads")) is not None:
            heads = got if got.shape == own.shape else got[:, first:end]
            yield "heads", rank, *compare(heads, own)
        terms[first] = heads @ T[f"{block}.out"][:, first:end].T
        # Engines add the bias on one rank, or a part of it on each, or after the sum.
        tried = [
            compare_sketch(recorded[rank], terms[first] + it * added)
            for it in (0, 1, 1 / S["world"])
        ]
        yield "partial", rank, *min(tried, key=lambda it: float(it[0].median()))
    whole = inner[0] if op == "moe" else sum(terms.values(), added)
    sketched, total = whole @ T["projection"], torch.stack(recorded).sum(0)[:, :-1]
    for rank, got in enumerate(recorded):
        if op == "moe":  # What the other ranks' partials leave of the whole is this one's.
            error, factor = compare(got[:, :-1], sketched - total + got[:, :-1])
            yield "partial", rank, error.where(got[:, -1] != -1, -1), factor
        yield "sum", rank, *compare_sketch(T[f"rank{rank}.result"], whole)
        after = T["residual"] + S["residual_multiplier"] * norm(whole, f"{block}.post_norm")
        yield "next residual", rank, *compare_sketch(T[f"rank{rank}.next_residual"], after)


def cache() -> Steps:
    """Only the next layer's cache, or the last hidden states, show what the blocks did."""

    def run(scaled: tuple[str, int] | None) -> Tensor:
        x = T["residual"]
        for block, op, columns in (it.values() for it in S["blocks"]):
            terms = globals()[op](norm(x, f"{block}.norm"), block)
            if op != "moe":
                terms = [
                    terms[:, a:z] @ T[f"{block}.out"][:, a:z].T / columns.count([a, z])
                    for a, z in columns
                ]
            terms = [it * (1.01 if (block, rank) == scaled else 1) for rank, it in enumerate(terms)]
            total = norm(sum(terms, bias(f"{block}.out.bias")), f"{block}.post_norm")
            x = x + S["residual_multiplier"] * total
        view = S["view"]
        x = norm(x, f"{view}.norm")
        if f"{view}.k_proj" in T:  # The recorded keys have had their rope undone.
            x = torch.cat(
                [norm(linear(x, f"{view}.k_proj"), f"{view}.k_norm"), linear(x, f"{view}.v_proj")],
                1,
            )
        elif f"{view}.latent_norm" in T:
            x = torch.cat(compress(x, view), 1)
        return x[-len(T["part0"]) :] * T["scales"]

    expected = run(None)
    errors = torch.zeros_like(expected)
    for at, (name, ranks, first, end) in enumerate(S["parts"]):
        errors[:, first:end] = T[f"part{at}"] - expected[:, first:end]
        yield from (
            (name, rank, *compare(T[f"part{at}"], expected[:, first:end])) for rank in ranks
        )
    # The errors are fitted to the directions in which 1% more of each partial moves those rows.
    if partials := [(it["name"], rank) for it in S["blocks"] for rank in range(S["world"])]:
        own = judged(torch.arange(len(errors)))
        weights = 1 / errors[own].norm(dim=1, keepdim=True).clamp(min=1e-20)
        moves = torch.stack(
            [((run(it) - expected)[own] * 100 * weights).flatten() for it in partials]
        ).double()
        factors = (moves @ moves.T).pinverse() @ moves @ (errors[own] * weights).flatten().double()
        for (block, rank), factor in zip(
            partials, factors[:, None].expand(-1, len(errors)), strict=True
        ):
            yield f"{block} partial", rank, factor.abs(), factor


def judged(values: Tensor) -> Tensor:
    """The values of the finding's tokens, out of those of the last ones."""
    first = S["tokens"] - len(values)
    return values[max(0, S["from"] - first) : S["to"] + 1 - first]


def main() -> int:
    print(f"tpgate's finding: {S['finding']}\nmedians over tokens {S['from']} to {S['to']}:")
    print(f"{'step':30} rank    error   factor")
    found = []
    for step, rank, errors, factors in sorted(globals()[S["kind"]](), key=lambda it: it[:2]):
        seen, rank = judged(errors) != -1, rank + S["first_rank"]
        if seen.any():
            own = {"error": judged(errors)[seen].median(), "factor": judged(factors)[seen].median()}
            is_blamed = step in S["steps"] and rank in (S["ranks"] or [rank])
            print(f"{step:30} {rank:4} {own['error']:8.2%} {own['factor']:+8.2%}", "<-" * is_blamed)
            found += [abs(float(own[S["statistic"]]))] * is_blamed
    if not found or (math.isfinite(float(S["value"])) and not math.isfinite(sum(found))):
        print(
            "this script has no figure for what tpgate measured, so `tpgate replay` must judge it"
        )
        return 2
    shows = not all(it < abs(float(S["value"])) / 2 for it in found)
    said = "the difference shows here too" if shows else "less than half of that shows here"
    print(f"tpgate measured a relative {S['statistic']} of {float(S['value']):.2%}, and {said}")
    return int(shows)


if __name__ == "__main__":
    sys.exit(main())
