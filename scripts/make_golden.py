#!/usr/bin/env python3
"""Records what transformers makes of each case, as goldens/<case>.json beside its manifest.

Nothing of tpgate runs here, which is what makes a golden an outside oracle.
Needs: pip install torch transformers accelerate xxhash
"""

import argparse
import copy
import functools
import json
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any
from unittest import mock

try:
    import torch
    import transformers
    import xxhash
    from huggingface_hub import snapshot_download
    from safetensors import safe_open
    from safetensors.torch import save_file
except ImportError as missing:
    ADVICE = "run `pip install torch transformers accelerate xxhash`, or use another Python"
    print(f"error: {sys.executable}: {missing}; {ADVICE}", file=sys.stderr)
    sys.exit(2)

Json = dict[str, Any]

TOP = 8
DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
SPELLINGS = {
    "fp32": ["f32", "float32", "float"],
    "fp16": ["f16", "float16", "half"],
    "bf16": ["bfloat16"],
}
NOT_THE_TEXT_MODEL = re.compile(
    r"^((language_)?model\.)*(visual|vision_tower|vision_model|multi_modal_projector|mtp)\."
    r"|rotary_emb\.inv_freq$"
)
# Kimi K2 is DeepSeek V3 under a name that transformers does not know.
RENAMED: dict[str, Json] = {"kimi_k2": {"model_type": "deepseek_v3", "auto_map": {}}}
PACKED_PARTS = ["qweight", "qzeros", "scales", "g_idx"]
GROUPED_PARTS = [
    "",
    "_packed",
    "_shape",
    "_scale",
    "_scale_2",
    "_global_scale",
    "_zero_point",
    "_g_idx",
]
QUANTIZATION_PARTS = re.compile(
    rf"(\.({'|'.join(PACKED_PARTS)})|\.weight_\w+|_scales?|_scale_inv|_zero_point|_blocks)$"
)
QUANTIZED_TYPES = (torch.float8_e4m3fn, torch.int32, torch.int8, torch.uint8)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def read_json(path: Path) -> Json:
    try:
        # JSON has no Infinity or NaN, so they are kept in the form that transformers 5 saves.
        value = json.loads(path.read_bytes(), parse_constant=lambda name: {"__float__": name})
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    if not isinstance(value, dict):
        raise ValueError(f"{path}: not a JSON object")
    return value


def without_nulls(keys: Json) -> Json:
    return {key: value for key, value in keys.items() if value is not None}


def cases_of(manifest: Json) -> Iterator[Json]:
    """The cases, with the keys of TensorRT-Model-Connect's older layout rewritten as tpgate's."""
    defaults: Json = {}
    if manifest.keys() & {"task_strategy", "runtime_strategy", "max_cache_length"}:
        precision = manifest.get("precision", "fp32")
        defaults = {"max_new_tokens": 30, "reference_precision": precision} | manifest
    for own in map(without_nulls, manifest["testcases"]):
        case = defaults | own
        if "prompt" in own:
            case.pop("prompt_repeat", None)
        for holder in [case, case.get("metadata", {})]:
            case.update(holder.get("contract_config") or {})
        family, is_rendered = case.get("reference_family"), "<|im_start|>" in case.get("prompt", "")
        if family == "multimodal_chat_qwen35" or (
            family == "chat_qwen3_posttrained" and not is_rendered
        ):
            case.update(use_chat_template=True, enable_thinking=False)
        yield case


def precision_of(case: Json) -> str:
    asked = str(case.get("reference_precision", "fp32")).strip().lower().removeprefix("torch.")
    for name, others in SPELLINGS.items():
        if asked == name or asked in others:
            return name
    raise ValueError(f"`reference_precision` is {asked!r}; use fp32, bf16 or fp16")


def samples(case: Json) -> bool:
    return bool(
        case.get("do_sample")
        or case.get("temperature", 1) not in (0, 1)
        or case.get("top_k", 0) > 1
        or case.get("top_p", 1) < 1
        or case.get("min_p", 0) > 0
    )


def text_of(case: Json) -> str:
    if "prompt_repeat" not in case:
        return str(case["prompt"])
    repeat = case["prompt_repeat"]
    copies = repeat.get("separator", "").join([repeat["text"]] * repeat["count"])
    return str(copies + repeat.get("suffix", ""))


def conversation_of(case: Json) -> list[Json]:
    if "messages" in case:
        return list(case["messages"])
    system = (
        [{"role": "system", "content": case["system_prompt"]}] if "system_prompt" in case else []
    )
    return [*system, {"role": "user", "content": text_of(case)}]


def file_name(case: str) -> str:
    """Percent-encodes a case's name as tpgate does, so that its file stays inside the folder."""
    unsafe = rb"^[.-]|[^A-Za-z0-9_.-]"
    return re.sub(unsafe, lambda byte: b"%%%02X" % byte[0][0], case.encode()).decode() + ".json"


def short(value: torch.Tensor) -> float:
    """Rounds to the fewest digits that still give the same f32."""
    return float(str(value.float().numpy()))


def locate(path: Path, manifest: Json, override: str | None, own_code: bool = False) -> Path:
    model = override or manifest.get("hf_id")
    if not model:
        raise ValueError("`hf_id` is missing; add it or pass --model")
    for folder in [Path(model)] if override else [path.parent / model, Path(model)]:
        if folder.is_dir():
            return folder
    name, _, revision = model.partition("@")
    if not revision and name == manifest.get("hf_id"):
        revision = manifest.get("hf_revision")
    wanted = ["*.json", "*.jinja", "*.safetensors", "*.txt"] + ["*.py"] * own_code
    return Path(
        snapshot_download(
            name, revision=revision or None, allow_patterns=wanted, ignore_patterns=["*/*"]
        )
    )


def stored(folder: Path) -> Iterator[tuple[str, torch.Tensor]]:
    files = {"model.safetensors"}
    if not (folder / "model.safetensors").exists():
        files = set(read_json(folder / "model.safetensors.index.json")["weight_map"].values())
    # Layers for multi-token prediction may follow the model's own.
    layers = read_json(folder / "config.json").get("num_hidden_layers")
    for file in files:
        with safe_open(folder / file, "pt") as tensors:
            for name in tensors.keys():  # noqa: SIM118 (it is not iterable)
                layer = re.match(r"model\.layers\.(\d+)\.", name)
                is_draft = layers and layer and int(layer[1]) >= layers
                if not (is_draft or NOT_THE_TEXT_MODEL.search(name)):
                    yield name, tensors.get_tensor(name)


def digest(tensor: torch.Tensor) -> str:
    return xxhash.xxh3_64_hexdigest(tensor.flatten().view(torch.uint8).numpy().data)


def quantization_of(folder: Path, config: Json) -> Json:
    """The checkpoint's description of its quantisation, wherever its tool has put that."""
    for holder in [config, config.get("text_config") or {}]:
        if found := holder.get("quantization_config") or holder.get("compression_config"):
            return dict(found)
    own_files = (folder / name for name in ["quantize_config.json", "quant_config.json"])
    return next((read_json(path) for path in own_files if path.exists()), {})


def unpack(words: torch.Tensor, bits: int, dim: int) -> torch.Tensor:
    """Splits each word along `dim` into its fields, from the lowest bits up."""
    fields = [(words >> shift) & (2**bits - 1) for shift in range(0, 8 * words.itemsize, bits)]
    return torch.stack(fields, dim + 1).flatten(dim, dim + 1)


def unpacked_weight(parts: dict[str, torch.Tensor], settings: Json) -> torch.Tensor:
    """An AWQ or GPTQ matrix. Both store it transposed, and AWQ packs its words the other way."""
    scales = parts["scales"].float()
    rows = scales.shape[1]
    # AutoRound's modules may differ in their bits and their groups, which the shapes then show.
    is_mixed = bool(settings.get("extra_config"))
    bits = settings.get("bits") or settings["w_bit"]
    bits = 32 * parts["qzeros"].shape[1] // rows if is_mixed else bits
    if parts["qweight"].shape[1] == rows:
        # Format `gptq` subtracts 1 from every zero point by one subtraction from the whole word.
        names = {settings.get(key) for key in ["checkpoint_format", "format", "packing_format"]}
        is_v2 = bool(names & {"gptq_v2", "auto_round", "auto_round:gptqmodel"})
        ones = 0 if is_v2 else (2**32 - 1) // (2**bits - 1)
        values, zeros = unpack(parts["qweight"], bits, 0), unpack(parts["qzeros"] + ones, bits, 1)
    else:
        # A word has its even outputs first, and then its odd ones.
        values, zeros = (
            it.unflatten(1, (-1, 2, 16 // bits)).transpose(2, 3).flatten(1)
            for it in (unpack(parts["qweight"], bits, 1), unpack(parts["qzeros"], bits, 1))
        )
    size = settings.get("group_size") or settings.get("q_group_size") or 128
    size = -(-len(values) // len(scales)) if is_mixed else size
    in_order = torch.arange(len(values)) // (size if size > 0 else len(values))
    groups = parts.get("g_idx", in_order).long()
    return ((values[: len(groups), :rows] - zeros[groups, :rows]) * scales[groups]).T


def scaled_weight(weight: torch.Tensor, scales: torch.Tensor, settings: Json) -> torch.Tensor:
    """An FP8 matrix, or those of all a layer's experts."""
    groups = [group["weights"] or {} for group in settings.get("config_groups", {}).values()]
    sizes = [settings.get("weight_block_size"), *(it.get("block_structure") for it in groups)]
    sizes += [[1, it["group_size"]] for it in groups if it.get("group_size")]
    (rows, cols), scales = weight.shape[-2:], scales.float().reshape(*weight.shape[:-2], -1)
    # The config need not state a scale for each row, one for the matrix, or ModelOpt's blocks.
    blocks = [*filter(None, sizes), [1, cols], [rows, cols], [128, 128]]
    fitting = [it for it in blocks if -(-rows // it[0]) * -(-cols // it[1]) == scales.shape[-1]]
    if not fitting:
        raise ValueError(f"a matrix of {rows} by {cols} has {scales.shape[-1]} scales")
    tall, wide = fitting[0]
    scales = scales.unflatten(-1, (-(-rows // tall), -1))
    return (
        weight.float()
        * scales[..., torch.arange(rows)[:, None] // tall, torch.arange(cols) // wide]
    )


def grouped_weight(parts: dict[str, torch.Tensor]) -> torch.Tensor:
    """A matrix of compressed-tensors' integers, or one in NVFP4, MXFP4 or MXFP8. The parts are
    named by what follows `weight`."""
    values, scales = parts.get("_packed", parts.get("")), parts["_scale"]
    zeros, rounded_to = parts.get("_zero_point", torch.zeros(())), torch.float32
    assert values is not None
    if values.dtype == torch.int32:
        rows, cols = parts["_shape"].tolist()
        bits = 4 if values.shape[1] == -(-cols // 8) else 8
        values = unpack(values, bits, 1)[:, :cols] - 2 ** (bits - 1)
        if zeros.dtype == torch.int32:
            zeros = unpack(zeros, bits, 0)[:rows] - 2 ** (bits - 1)
    elif values.dtype == torch.uint8:
        values = torch.cat([E2M1, -E2M1])[unpack(values, 4, 1).long()]
    # compressed-tensors rounds what it unpacks: integers to their scales' type, and NVFP4 to bf16.
    if not values.is_floating_point() or "_global_scale" in parts:
        rounded_to = torch.bfloat16 if values.is_floating_point() else scales.dtype
    scales = 2 ** (scales.float() - 127) if scales.dtype == torch.uint8 else scales.float()
    scales = torch.atleast_2d(scales / parts.get("_global_scale", 1) * parts.get("_scale_2", 1))
    groups = torch.arange(values.shape[1]) // -(-values.shape[1] // scales.shape[1])
    if "_g_idx" in parts and parts["_g_idx"].min() >= 0:
        groups = parts["_g_idx"].long()
    zeros = zeros.float().expand_as(scales)
    return torch.mul(values.float() - zeros[:, groups], scales[:, groups]).to(rounded_to)


def dequantized(
    tensors: dict[str, torch.Tensor], settings: Json, dtype: torch.dtype
) -> dict[str, torch.Tensor]:
    """transformers needs a GPU or another package for most formats, so they are undone here."""
    plain = {name: it for name, it in tensors.items() if not QUANTIZATION_PARTS.search(name)}
    for name, tensor in tensors.items():
        weight = name.removesuffix("_packed")
        scales = tensors.get(f"{weight}_scale_inv", tensors.get(f"{weight}_scale"))
        if name.endswith(".qweight"):
            module = name.removesuffix("qweight")
            parts = {it: tensors[module + it] for it in PACKED_PARTS if module + it in tensors}
            plain[f"{module}weight"] = unpacked_weight(parts, settings).to(dtype).contiguous()
        elif name.endswith("_blocks"):
            experts = name.removesuffix("_blocks")
            each = zip(tensor.flatten(2), tensors[f"{experts}_scales"], strict=True)
            matrices = [grouped_weight({"": it, "_scale": own}).T.to(dtype) for it, own in each]
            plain[experts] = torch.stack(matrices)
        elif tensor.dtype not in QUANTIZED_TYPES or QUANTIZATION_PARTS.search(weight):
            continue
        elif scales is None:
            raise ValueError(f"tensor `{weight}_scale` is missing")
        elif tensor.dtype == torch.float8_e4m3fn and scales.is_floating_point():
            plain[name] = scaled_weight(tensor, scales, settings).to(dtype)
        else:
            parts = {it: tensors[weight + it] for it in GROUPED_PARTS if weight + it in tensors}
            plain[weight] = grouped_weight(parts).to(dtype)
    return plain


def model_class(folder: Path, own_code: bool = False) -> Any:
    """Some models with a vision tower have no class for their text model alone."""
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=own_code)
    has_one = "AutoModelForCausalLM" in getattr(config, "auto_map", {}) and own_code
    if has_one or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def load(folder: Path, config: Json, dtype: torch.dtype, **more: Any) -> Any:
    """Returns the model and transformers' account of its tensors."""
    options: Json = {"dtype": dtype, "output_loading_info": True, "trust_remote_code": False} | more
    own_code = options["trust_remote_code"]
    plain = copy.deepcopy(config) | RENAMED.get(config.get("model_type", ""), {})
    is_quantized = any(it.dtype in QUANTIZED_TYPES for _, it in stored(folder))
    if not is_quantized and plain == config:
        return model_class(folder, own_code).from_pretrained(folder, **options)
    tensors = dequantized(dict(stored(folder)), quantization_of(folder, config), dtype)
    for holder in [plain, plain.get("text_config") or {}]:
        holder.pop("quantization_config", None)
        holder.pop("compression_config", None)
    with tempfile.TemporaryDirectory() as scratch:
        Path(scratch, "config.json").write_text(json.dumps(plain))
        save_file(tensors, Path(scratch, "model.safetensors"), {"format": "pt"})
        del tensors
        for code in folder.glob("*.py") if own_code else []:
            shutil.copy(code, scratch)
        return model_class(Path(scratch), own_code).from_pretrained(scratch, **options)


def load_whole(folder: Path, config: Json, dtype: torch.dtype, embeds: bool, **more: Any) -> Any:
    """Refuses a checkpoint that lacks a tensor, which transformers would make up."""
    model, loading = load(folder, config, dtype, **more)
    missing = [key for key in loading["missing_keys"] if not (embeds and "lm_head" in key)]
    missing = [key for key in missing if not NOT_THE_TEXT_MODEL.search(key)]
    if missing:
        raise ValueError(f"{folder}: tensor `{min(missing)}` is missing")
    return model


class Reference:
    """One checkpoint in transformers, in one precision."""

    def __init__(self, folder: Path, precision: str, embeds: bool) -> None:
        self.precision, self.embeds = precision, embeds
        self.folder = folder
        self.config = config = read_json(folder / "config.json")
        self.model = load_whole(folder, config, DTYPES[precision], embeds)

        generation = folder / "generation_config.json"
        settings = [read_json(generation)] if generation.exists() else []
        settings += [config, config.get("text_config") or {}]
        stated = (one.get("eos_token_id") for one in settings)
        eos: Any = next((ids for ids in stated if ids is not None), [])
        self.eos = eos if isinstance(eos, list) else [eos]

        self.digests = dict(sorted((name, digest(tensor)) for name, tensor in stored(folder)))
        tied = self.model.get_output_embeddings().weight is self.model.get_input_embeddings().weight
        if (embeds or tied) and any("embed_tokens." in name for name in self.digests):
            self.digests = {k: v for k, v in self.digests.items() if "lm_head." not in k}

    @functools.cached_property
    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.folder, trust_remote_code=False)

    def render(self, case: Json, now: datetime) -> str:
        options = {key: case[key] for key in ["enable_thinking", "tools"] if key in case}
        tokenizer, messages = self.tokenizer, conversation_of(case)
        # The clock is held, so that the golden's date is the one that the template prints.
        with mock.patch("transformers.utils.chat_template_utils.datetime", now=lambda: now):
            return str(
                tokenizer.apply_chat_template(
                    messages, add_generation_prompt=True, tokenize=False, **options
                )
            )

    def prompt(self, case: Json, now: datetime) -> list[int]:
        if "prompt_token_ids" in case:
            return list(case["prompt_token_ids"])
        needs_template = bool(case.keys() & {"messages", "system_prompt", "tools"})
        chat = case.get("use_chat_template", needs_template)
        text = self.render(case, now) if chat else text_of(case)
        ids = list(self.tokenizer(text, add_special_tokens=not chat)["input_ids"])
        if not ids:
            raise ValueError("the prompt is empty")
        return ids

    def decode(self, tokens: list[int]) -> str:
        """A prompt of ids needs no tokenizer, and without one the answer has no text."""
        names = ["tokenizer.json", "vocab.json", "tokenizer.model"]
        if not any((self.folder / name).exists() for name in names):
            return ""
        options = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
        return str(self.tokenizer.decode(tokens, **options))

    def continuation(self, case: Json, prompt: list[int]) -> Iterator[Json]:
        """Decodes greedily. `generate` would add the checkpoint's own sampling defaults."""
        penalty = float(case.get("repetition_penalty", 1))
        penalize: Any = transformers.RepetitionPenaltyLogitsProcessor(penalty)
        seen = fed = torch.tensor([prompt])
        state: Json = {}
        for _ in range(case.get("max_new_tokens", 20)):
            out = self.model(fed, use_cache=True, logits_to_keep=1, **state)
            logits = penalize(seen, out.logits[:, -1].float())[0]
            if not logits.isfinite().all():
                raise ValueError("the logits are not finite; set `reference_precision` to fp32")
            values, ids = logits.sort(descending=True, stable=True)
            top = [[int(ids[at]), short(values[at])] for at in range(min(TOP, len(ids)))]
            yield {"token": int(ids[0]), "top": top, "rms": short(logits.square().mean().sqrt())}
            if int(ids[0]) in self.eos:
                return
            # The cache's name varies by release, so every output but the logits is passed back.
            fed, state = ids[None, :1], {key: out[key] for key in out if key != "logits"}
            seen = torch.cat([seen, fed], dim=1)

    def embedding(self, prompt: list[int]) -> list[float]:
        last = self.model.base_model(torch.tensor([prompt])).last_hidden_state[0, -1].float()
        return [short(value) for value in last / last.norm()]

    @torch.no_grad()
    def golden(self, case: Json) -> Json:
        now = datetime.now().replace(microsecond=0)
        prompt = self.prompt(case, now)
        steps = [] if self.embeds or samples(case) else list(self.continuation(case, prompt))
        tokens = [step["token"] for step in steps]
        return {
            "schema": 2,
            "made_by": f"transformers {transformers.__version__}, torch {torch.__version__}",
            "made_at": now.isoformat(),
            "precision": self.precision,
            "prompt_token_ids": prompt,
            "steps": steps,
            "text": self.decode(tokens),
            "embedding": self.embedding(prompt) if self.embeds else None,
            "digests": self.digests,
            "config": self.config,
            "eos_token_ids": self.eos,
        }


def write(path: Path, golden: Json) -> None:
    """Writes one line for each key. The write is atomic, so that no rank reads half a file."""
    compact = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode
    lines = [f'  "{key}": {compact(value)}' for key, value in golden.items()]
    path.parent.mkdir(exist_ok=True)
    draft = path.with_name(f".{path.name}")
    draft.write_text("{\n" + ",\n".join(lines) + "\n}\n")
    draft.replace(path)


def record(path: Path, names: Sequence[str], override: str | None) -> Iterator[str]:
    manifest = without_nulls(read_json(path))
    embeds = "embedding" in (manifest.get("task"), manifest.get("task_strategy"))
    cases = [case for case in cases_of(manifest) if not names or case["name"] in names]
    for precision in sorted({precision_of(case) for case in cases}):
        folder = locate(path, manifest, override)
        reference = Reference(folder, precision, embeds)
        for case in (case for case in cases if precision_of(case) == precision):
            target = path.parent / "goldens" / file_name(case["name"])
            write(target, reference.golden(case))
            print(target)
            yield case["name"]
        del reference


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("manifests", nargs="+", type=Path, metavar="MANIFEST")
    parser.add_argument("--case", action="append", default=[], metavar="NAME", help="only this")
    parser.add_argument("--model", metavar="DIR|ID", help="in place of the manifest's `hf_id`")
    args = parser.parse_args(arguments)
    transformers.logging.set_verbosity_error()
    if not sys.stderr.isatty():
        transformers.logging.disable_progress_bar()

    made: set[str] = set()
    for path in args.manifests:
        try:
            made.update(record(path, args.case, args.model))
        except Exception as error:  # Each library that reads a checkpoint raises its own type.
            cause = f"`{error.args[0]}` is missing" if type(error) is KeyError else str(error)
            cause = " ".join(cause.removeprefix(f"{path}: ").split())
            print(f"error: {path}: {cause}", file=sys.stderr)
            return 2
    unknown = [name for name in args.case if name not in made]
    if unknown or not made:
        print(f"error: the manifests have no case {(unknown or [''])[0]!r}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
