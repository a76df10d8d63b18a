#!/usr/bin/env python3
"""Gives `tpgate probe` the logits of a family that only transformers implements.

Each line of the input is a request in JSON. Its reply is one line of JSON, which may be followed
by rows of f32. A request that fails ends the script, with `error` in the reply.
"""

import functools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

# This comes first, since it says what to install if a package is missing.
import make_golden
import torch
import transformers
from make_golden import DTYPES, Json

# The logits of one forward pass have at most about this many values.
MOST_LOGITS = 2**28
CONTEXT_KEYS = ["max_position_embeddings", "max_seq_len", "seq_length", "model_max_length"]
# fp32 on a GPU may be TF32, whose products are cut short at a quarter of bf16's largest rounding.
TF32_OVER_BF16 = 0.25


def quantizes_inputs(settings: Json) -> bool:
    groups = settings.get("config_groups", {}).values()
    by_name = any(settings.get(it) for it in ["activation_scheme", "quant_algo", "kv_cache_scheme"])
    return by_name or any(it.get("input_activations") for it in groups)


def with_f32_head(model: Any) -> Any:
    """The head then leaves its logits unrounded, and computes only the last `model.wanted` rows."""
    head = model.get_output_embeddings()
    if isinstance(head, torch.nn.Linear):
        weight, bias = head.weight.float(), None if head.bias is None else head.bias.float()

        def forward(x: torch.Tensor) -> torch.Tensor:
            last = x[..., -model.wanted :, :].to(weight)
            return torch.nn.functional.linear(last, weight, bias)

        setattr(head, "forward", forward)  # noqa: B010 (mypy refuses to assign to a method)
    return model


class Served:
    def __init__(self, model: str, own_code: bool, may_use_gpu: bool) -> None:
        self.folder = make_golden.locate(Path(), {}, model, own_code)
        self.config = make_golden.read_json(self.folder / "config.json")
        self.options: Json = {"trust_remote_code": own_code}
        known = self.config.get("model_type") in transformers.CONFIG_MAPPING
        if not (known or own_code) and self.config.get("auto_map"):
            raise ValueError(
                "only the checkpoint's own Python code implements it; "
                "if you trust that code, pass --trust-remote-code"
            )
        self.text = transformers.AutoConfig.from_pretrained(self.folder, **self.options)
        self.text = self.text.get_text_config()
        if may_use_gpu and torch.cuda.is_available():
            self.options["device_map"] = "auto"
        self.exact = functools.lru_cache(maxsize=1)(self._exact)
        self.coarse = functools.lru_cache(maxsize=1)(self._coarse)

    def _load(self, dtype: torch.dtype) -> Any:
        return make_golden.load_whole(self.folder, self.config, dtype, False, **self.options)

    def _exact(self, rounded: str, precision: str) -> Any:
        """The model in fp32, with `none` of its weights rounded, its `matrices` or `all`."""
        model = self._load(torch.float32)
        for it in model.parameters():
            if rounded == "all" or (rounded == "matrices" and it.dim() > 1):
                it.copy_(it.to(DTYPES[precision]))
        return with_f32_head(model)

    def _coarse(self, precision: str) -> Any:
        return with_f32_head(self._load(DTYPES[precision]))

    def describe(self) -> Json:
        lengths = (getattr(self.text, key, None) for key in CONTEXT_KEYS)
        tensors = [(it.numel(), name, it.dtype) for name, it in make_golden.stored(self.folder)]
        names = {dtype: name for name, dtype in DTYPES.items()}
        return {
            "version": transformers.__version__,
            "vocab_size": self.text.vocab_size,
            "context": next((it for it in lengths if it and it > 0), None),
            "precision": names.get(max(tensors)[2], "bf16"),
            "has_experts": any("expert" in name or "moe" in name for _, name, _ in tensors),
            "quantizes": quantizes_inputs(make_golden.quantization_of(self.folder, self.config)),
        }

    def logits(self, model: Any, tokens: list[int], first: int) -> Iterator[torch.Tensor]:
        """The rows from position `first` on. Every pass starts at the first token, since some
        models cannot go on from a cache with more than one."""
        step = MOST_LOGITS // self.text.vocab_size
        for start in range(first, len(tokens), step):
            ids = torch.tensor([tokens[: start + step]], device=model.device)
            model.wanted = ids.shape[1] - start
            logits = model(ids, use_cache=False).logits
            yield logits[0, -model.wanted :, : self.text.vocab_size].float().cpu()

    def some(self, model: Any, request: Json) -> torch.Tensor:
        """The logits of the `wanted` ids at each wanted position, one after the other."""
        wanted, first = dict(request["wanted"]), request["wanted"][0][0]
        rows = (it for some in self.logits(model, request["tokens"], first) for it in some)
        return torch.cat([it[wanted[at]] for at, it in enumerate(rows, first) if at in wanted])

    def gaps(self, request: Json) -> Iterator[torch.Tensor]:
        """For each seed, how far the logits in 16 bits are from those in fp32 on the same weights.
        A seed moves some of the embeddings by one step, so that all later roundings differ."""
        is_fp32 = request["precision"] == "fp32"
        precision = "bf16" if is_fp32 else request["precision"]
        exact = self.some(self.exact("none" if is_fp32 else "all", request["precision"]), request)
        model, roundoff = self.coarse(precision), torch.finfo(DTYPES[precision]).eps / 2

        def moved(_module: Any, _inputs: Any, rows: torch.Tensor) -> torch.Tensor:
            factors = 1 + roundoff * (2 * torch.rand(rows.shape, device=rows.device) - 1)
            return (rows * factors).to(rows.dtype)

        for seed in range(*request["seeds"]):
            torch.manual_seed(seed)
            with model.get_input_embeddings().register_forward_hook(moved):
                yield (self.some(model, request) - exact) * (TF32_OVER_BF16 if is_fp32 else 1)

    def rows(self, request: Json) -> Iterator[torch.Tensor]:
        if "seeds" in request:
            return self.gaps(request)
        model = self.exact(request["rounded"], request["precision"])
        return self.logits(model, request["tokens"], request["first"])


def reply(out: BinaryIO, header: Json, values: torch.Tensor | None = None) -> None:
    out.write(json.dumps(header).encode() + b"\n")
    if values is not None:
        out.write(values.contiguous().numpy().data)
    out.flush()


@torch.no_grad()
def main() -> None:
    # Whatever a library or the checkpoint's code prints must not get between the replies.
    out = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        served = Served(**json.loads(sys.stdin.readline()))
        reply(out, {"described": served.describe()})
        for line in sys.stdin:
            for values in served.rows(json.loads(line)):
                reply(out, {"values": values.numel()}, values)
    except Exception as error:  # Each library that reads a checkpoint raises its own type.
        reply(out, {"error": " ".join(str(error).split())})


if __name__ == "__main__":
    main()
