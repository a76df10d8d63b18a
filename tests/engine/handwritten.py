"""A tensor-parallel Llama or Qwen2-MoE in plain PyTorch, as a user might write it.

Its ranks are threads, and its batch is flat, like vLLM's.
`Setup` chooses where it sums, and may spoil any of its tensors.
"""

import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.nn import Module, ModuleList, Parameter
from torch.nn.functional import linear, scaled_dot_product_attention, silu
from tpgate_tap import Tap


@dataclass
class Setup:
    world: int = 3
    dtype: torch.dtype = torch.bfloat16
    # Whether the next norm does a block's sum.
    deferred: bool = False
    # Whether the sum goes through torch.distributed, where the tap can see it.
    visible: bool = True
    # How much of a closing projection's bias each rank adds, given its rank and the world size.
    bias: Callable = lambda rank, world: rank == 0
    # How experts are divided: by "rows", as "linear" or "round robin" whole ones, or "reversed".
    experts: str = "rows"
    # The shared expert is split by "rows", is added "after" the sum, or has this share on a rank.
    shared: str | Callable = "rows"
    # It is given a rank, the name of a tensor and the tensor, and returns what to go on with.
    spoil: Callable = lambda rank, name, tensor: tensor


class Rank:
    def __init__(self, rank, setup, store, shared):
        self.rank, self.setup, self.shared = rank, setup, shared
        options = dist.ProcessGroupGloo._Options()
        options._devices = [dist.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=20)
        self.group = dist.ProcessGroupGloo(store, rank, setup.world, options)

    def spoil(self, name, tensor):
        return self.setup.spoil(self.rank, name, tensor)

    def own(self, count, each=1):
        """A slice of `count` items. The first ranks get one more, if they do not divide."""
        items = torch.arange(count).tensor_split(self.setup.world)[self.rank]
        return slice(int(items[0]) * each, (int(items[-1]) + 1) * each)

    def gather(self, tensor):
        slots, barrier = self.shared
        slots[self.rank] = tensor
        barrier.wait(20)
        everyone = list(slots)
        barrier.wait(20)
        return everyone

    def sum(self, name, partial):
        if self.setup.visible:
            dist.all_reduce(partial, group=self.group)
            return self.spoil(f"{name}.sum", partial)
        terms = self.gather(self.spoil(f"{name}.term", partial))
        return self.spoil(f"{name}.sum", sum(terms[1:], terms[0]))


class Linear(Module):
    def __init__(self, weight, bias=None):
        super().__init__()
        self.weight, self.bias = Parameter(weight.clone(), requires_grad=False), bias

    def forward(self, x):
        return linear(x, self.weight, self.bias)


class Norm(Module):
    def __init__(self, rank, name, weights, eps):
        super().__init__()
        self.rank, self.name, self.eps = rank, name, eps
        self.weight = weights[f"{name}.weight"]

    def forward(self, x, residual=None, summed_by=None):
        if residual is not None:
            x = self.rank.sum(summed_by, x) if self.rank.setup.deferred else x
            x = self.rank.spoil(f"{self.name}.added", x) + residual
        normed = x.float() * (x.float().square().mean(-1, keepdim=True) + self.eps).rsqrt()
        return self.rank.spoil(self.name, normed.to(x.dtype) * self.weight), x


class Block(Module):
    def __init__(self, rank, name, weights):
        super().__init__()
        self.rank, self.name, self.weights = rank, name, weights

    def column_parallel(self, name, rows):
        weight, bias = (self.weights[f"{self.name}.{name}.{it}"] for it in ("weight", "bias"))
        return Linear(weight[rows], bias[rows])

    def row_parallel(self, name, columns):
        weight, bias = (self.weights.get(f"{self.name}.{name}.{it}") for it in ("weight", "bias"))
        share = self.rank.setup.bias(self.rank.rank, self.world)
        return Linear(weight[:, columns], None if bias is None else bias * share)

    @property
    def world(self):
        return self.rank.setup.world

    def finish(self, partial):
        partial = self.rank.spoil(self.name, partial)
        return partial if self.rank.setup.deferred else self.rank.sum(self.name, partial)


class Attention(Block):
    def __init__(self, rank, name, weights, config):
        super().__init__(rank, name, weights)
        self.dim, heads = config["head_dim"], config["num_attention_heads"]
        own, group = rank.own(heads), heads // config["num_key_value_heads"]
        self.kv_heads = torch.arange(heads)[own] // group
        self.q_proj = self.column_parallel("q_proj", rank.own(heads, self.dim))
        self.k_proj, self.v_proj = (self.column_parallel(it, slice(None)) for it in KV)
        self.o_proj = self.row_parallel("o_proj", rank.own(heads, self.dim))
        theta = config["rope_parameters"]["rope_theta"]
        self.frequencies = theta ** -(torch.arange(0, self.dim, 2) / self.dim)
        # For each request, its keys and values as [2, position, head, channel].
        self.cache = {}

    def rope(self, x, positions):
        angles = (positions[:, None] * self.frequencies)[:, None]
        (a, b), cos, sin = x.chunk(2, -1), angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)

    def forward(self, x, positions, requests):
        projections = (self.q_proj, self.k_proj, self.v_proj)
        q, k, v = (it(x).unflatten(-1, (-1, self.dim)) for it in projections)
        q, fresh = self.rope(q, positions), torch.stack([self.rope(k, positions), v])
        heads = []
        for name, rows in requests:
            earlier = self.cache.get(name, fresh[:, :0])[:, : positions[rows][0]]
            self.cache[name] = torch.cat([earlier, fresh[:, rows]], 1)
            keys, values = self.cache[name][:, :, self.kv_heads].transpose(1, 2)
            visible = torch.arange(keys.shape[1]) <= positions[rows, None]
            out = scaled_dot_product_attention(q[rows].transpose(0, 1), keys, values, visible)
            heads.append(out.transpose(0, 1).flatten(1))
        return self.finish(self.o_proj(self.rank.spoil(f"{self.name}.heads", torch.cat(heads))))


KV = ("k_proj", "v_proj")


class Mlp(Block):
    def __init__(self, rank, name, weights, config):
        super().__init__(rank, name, weights)
        own = rank.own(config["intermediate_size"])
        self.gate_proj, self.up_proj = (self.column_parallel(it, own) for it in GATE_UP)
        self.down_proj = self.row_parallel("down_proj", own)

    def forward(self, x):
        return self.finish(self.down_proj(silu(self.gate_proj(x)) * self.up_proj(x)))


GATE_UP = ("gate_proj", "up_proj")


class Moe(Block):
    """It has no module called `experts`, so the tap takes it for an MLP."""

    def __init__(self, rank, name, weights, config):
        super().__init__(rank, name, weights)
        self.top_k, self.count = config["num_experts_per_tok"], config["num_experts"]
        every, way = range(self.count), rank.setup.experts
        self.rows = rank.own(config["moe_intermediate_size"]) if way == "rows" else slice(None)
        own = {"linear": every, "reversed": every[::-1]}.get(way, every)[rank.own(self.count)]
        self.held = {"rows": every, "round robin": every[rank.rank :: self.world]}.get(way, own)
        is_split = rank.setup.shared == "rows"
        self.shared_rows = (
            rank.own(config["shared_expert_intermediate_size"]) if is_split else slice(None)
        )

    def expert(self, name, rows, x):
        gate, up, down = (
            self.weights[f"{self.name}.{name}.{it}.weight"] for it in (*GATE_UP, "down_proj")
        )
        return linear(silu(linear(x, gate[rows])) * linear(x, up[rows]), down[:, rows])

    def forward(self, x):
        logits = self.rank.spoil(
            f"{self.name}.gate", linear(x, self.weights[f"{self.name}.gate.weight"])
        )
        weights, chosen = logits.float().softmax(-1).topk(self.top_k)
        total = torch.zeros_like(x)
        for index in self.held:
            rows, place = (chosen == index).nonzero(as_tuple=True)
            loaded = self.rank.spoil(f"{self.name}.index", index) % self.count
            out = self.expert(f"experts.{loaded}", self.rows, x[rows])
            out = self.rank.spoil(f"{self.name}.{index}", out)
            total[rows] += out * weights[rows, place, None].to(x.dtype)
        gate = linear(x, self.weights[f"{self.name}.shared_expert_gate.weight"]).sigmoid()
        shared, way = (
            gate * self.expert("shared_expert", self.shared_rows, x),
            self.rank.setup.shared,
        )
        if way == "after":
            return self.finish(total) + shared
        return self.finish(
            total + shared * (1 if way == "rows" else way(self.rank.rank, self.name))
        )


class Layer(Module):
    def __init__(self, rank, name, weights, config):
        super().__init__()
        for norm in ("input_layernorm", "post_attention_layernorm"):
            setattr(self, norm, Norm(rank, f"{name}.{norm}", weights, config["rms_norm_eps"]))
        self.self_attn = Attention(rank, f"{name}.self_attn", weights, config)
        self.mlp = (Moe if "num_experts" in config else Mlp)(rank, f"{name}.mlp", weights, config)


class Engine(Module):
    def __init__(self, rank, folder):
        super().__init__()
        self.rank, config = rank, json.loads((folder / "config.json").read_text())
        stored = load_file(folder / "model.safetensors").items()
        weights = {name.removeprefix("model."): it.to(rank.setup.dtype) for name, it in stored}
        self.embed_tokens = torch.nn.Embedding.from_pretrained(weights["embed_tokens.weight"])
        names = (f"layers.{index}" for index in range(config["num_hidden_layers"]))
        self.layers = ModuleList(Layer(rank, name, weights, config) for name in names)
        self.norm = Norm(rank, "norm", weights, config["rms_norm_eps"])
        self.lm_head = Linear(weights["lm_head.weight"][rank.own(config["vocab_size"])])

    def forward(self, ids, positions, requests):
        x, residual, before = self.rank.spoil("embed", self.embed_tokens(ids)), None, None
        for layer in self.layers:
            x, residual = layer.input_layernorm(x, residual, before)
            x = layer.self_attn(x, positions, requests)
            x, residual = layer.post_attention_layernorm(x, residual, layer.self_attn.name)
            x, before = layer.mlp(x), layer.mlp.name
        x, _ = self.norm(x, residual, before)
        return torch.cat(self.rank.gather(self.lm_head(x)), -1)

    def step(self, *feeds):
        """Each feed is a request's name, a position and tokens. Returns their likeliest tokens."""
        ids, positions, requests = [], [], []
        for name, start, tokens in feeds:
            requests.append((name, slice(len(ids), len(ids) + len(tokens))))
            ids += tokens
            positions += range(start, start + len(tokens))
        likeliest = self(torch.tensor(ids), torch.tensor(positions), requests).argmax(-1).tolist()
        return [likeliest[rows] for _, rows in requests]

    def copy_cache(self, source, target):
        for layer in self.layers:
            layer.self_attn.cache[target] = layer.self_attn.cache[source]


def run(checkpoint, folder, work, setup=None, **tap):
    """Calls `work(engine, tap)` on every rank, and returns what rank 0's call does."""
    setup = setup or Setup()
    store, shared = dist.HashStore(), ([None] * setup.world, threading.Barrier(setup.world))

    def one(rank):
        engine = Engine(Rank(rank, setup, store, shared), checkpoint)
        # The id decides the sketches' key, so it leaves out the path, which differs between runs.
        how = {"rank": rank, "world": setup.world, "run_id": folder.name, **tap}
        with torch.no_grad(), Tap(engine, folder, **how) as opened:
            return work(engine, opened)

    with ThreadPoolExecutor(setup.world) as pool:
        return next(iter(list(pool.map(one, range(setup.world)))))


PROMPT = [(7 * at * at + 3 * at) % 263 for at in range(40)]


def answer(engine, tap, name="a", prompt=PROMPT, count=5, start=0):
    """A greedy answer to a prompt, of which `start` tokens are in the cache already."""
    tap.begin(name, prompt, greedy=True)
    tokens = [*prompt, engine.step((name, start, prompt[start:]))[0][-1]]
    for _ in range(count):
        tokens += engine.step((name, len(tokens) - 1, tokens[-1:]))[0]
    return tokens
