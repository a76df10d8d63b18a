"""Turns the sampling settings of vLLM and of transformers into the journal's `sampling`."""

import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from xxhash import xxh3_64_intdigest

Sampling = dict[str, object]
GREEDY: Sampling = {"temperature": 0}
# What a hand-written engine may give to `Tap.begin`.
NUMBERS = ("temperature", "top_p", "min_p")
PENALTIES = ("repetition_penalty", "presence_penalty", "frequency_penalty")
WHOLE_NUMBERS = ("top_k", "seed")

# The logits processors of transformers that the audit computes again, or that change no choice.
KNOWN = {
    "InfNanRemoveLogitsProcessor",
    "LogitNormalization",
    "MinLengthLogitsProcessor",
    "MinNewTokensLengthLogitsProcessor",
    "MinPLogitsWarper",
    "NoBadWordsLogitsProcessor",
    "NoRepeatNGramLogitsProcessor",
    "RepetitionPenaltyLogitsProcessor",
    "SequenceBiasLogitsProcessor",
    "SuppressTokensAtBeginLogitsProcessor",
    "SuppressTokensLogitsProcessor",
    "TemperatureLogitsWarper",
    "TopKLogitsWarper",
    "TopPLogitsWarper",
}
# These come after top-k, top-p and min-p, and only remove further tokens.
NARROWING = {"EpsilonLogitsWarper", "EtaLogitsWarper", "TypicalLogitsWarper"}


def seed_of(*parts: object) -> int:
    return xxh3_64_intdigest(repr(parts).encode())


def of_mapping(given: Mapping[str, float]) -> Sampling:
    if unknown := given.keys() - {*NUMBERS, *PENALTIES, *WHOLE_NUMBERS}:
        known = ", ".join((*NUMBERS, *WHOLE_NUMBERS, *PENALTIES))
        raise ValueError(f"`sampling` has {min(unknown)!r}; its keys may be {known}")
    settings: Sampling = {key: float(value) for key, value in given.items()}
    settings["top_k"] = max(0, int(given.get("top_k", 0)))
    settings["seed"] = seed_of(given["seed"]) if "seed" in given else None
    return {"temperature": 1.0, **settings}


def of_vllm(params: Any, unknown: str | None) -> Sampling:
    """`unknown` is what changes the choices of all the engine's requests, if anything does."""
    features = {
        "structured_outputs": "a grammar",
        "thinking_token_budget": "a budget for thinking",
        "trace_decode_token_ids": "a trace that is replayed",
    }
    used = (what for name, what in features.items() if getattr(params, name, None) is not None)
    if why := unknown or next(used, None):
        return {"temperature": params.temperature, "unknown": why}
    stops = {"tokens": sorted(params.all_stop_token_ids), "until": params.min_tokens}
    return compact(
        {name: getattr(params, name) for name in (*NUMBERS, *PENALTIES)}
        | {
            "top_k": max(0, params.top_k),
            "min_p_is_first": params.min_p > 0,
            "seed": None if params.seed is None else seed_of(params.seed),
            "biases": [[[token], bias] for token, bias in (params.logit_bias or {}).items()],
            "bad_words": params.bad_words_token_ids,
            "suppressed": [stops] if params.min_tokens else [],
            "allowed": params.allowed_token_ids,
        }
    )


def random_state(device: torch.device) -> int:
    """It is the same for two calls of `generate` that draw the same random numbers."""
    state = torch.cuda.get_rng_state(device) if device.type == "cuda" else torch.get_rng_state()
    return xxh3_64_intdigest(state.numpy().tobytes())


class OfGenerate:
    """The settings of one call of `generate`. `custom` is whether the caller added processors."""

    def __init__(self, config: Any, processors: list[Any], custom: bool, ids: Tensor) -> None:
        self._config, self._by_name = config, {type(it).__name__: it for it in processors}
        self._unknown = next(iter(self._by_name.keys() - KNOWN - NARROWING), None)
        if custom:
            self._unknown = "the caller's own code"
        elif getattr(config, "assistant_ensemble_weight", None) is not None:
            self._unknown = "an ensemble with the assistant"
        self._state = random_state(ids.device)

    def row(self, index: int, ids: list[int], mask: list[bool]) -> Sampling:
        """`ids` is one row of the batch, with its padding."""
        config = self._config
        temperature = (config.temperature or 1.0) if config.do_sample else 0
        if self._unknown:
            return {"temperature": temperature, "unknown": self._unknown}
        eos = torch.as_tensor([] if config.eos_token_id is None else config.eos_token_id)
        stops = eos.flatten().tolist()
        shortest = max(config.min_new_tokens or 0, (config.min_length or 0) - len(ids))
        suppressed: list[dict[str, Any]] = [
            {"tokens": stops if shortest else [], "until": shortest},
            {"tokens": list(config.suppress_tokens or [])},
            {"tokens": list(config.begin_suppress_tokens or []), "until": 1},
        ]
        biases = config.sequence_bias or []
        pairs = biases.items() if isinstance(biases, dict) else biases
        # A later bias for the same tokens replaces an earlier one.
        by_tokens = {tuple(tokens): bias for tokens, bias in pairs}
        words = [it for it in config.bad_words_ids or [] if not (len(it) == 1 and it[0] in stops)]
        # Older versions of transformers penalise the padding too.
        penalty = self._by_name.get("RepetitionPenaltyLogitsProcessor")
        skips_padding = isinstance(getattr(penalty, "prompt_ignore_length", None), Tensor)
        settings = {
            "temperature": temperature,
            "repetition_penalty": config.repetition_penalty,
            "biases": [[tokens, bias] for tokens, bias in by_tokens.items() if bias > -torch.inf],
            "bad_words": words + [it for it, bias in by_tokens.items() if bias == -torch.inf],
            "words_start_in_prompt": bool(words or by_tokens),
            "suppressed": [it for it in suppressed if it["tokens"]],
            "no_repeat_ngram_size": config.no_repeat_ngram_size,
            "padded_prompt": None if all(mask) else ids,
            "unpenalised": mask.index(True) if skips_padding and any(mask) else None,
        }
        if config.do_sample:
            settings |= {name: getattr(config, name) for name in ("top_k", "top_p", "min_p")}
            settings["is_narrowed"] = bool(self._by_name.keys() & NARROWING)
            settings["seed"] = seed_of(self._state, index)
        return compact(settings)


def compact(settings: Mapping[str, object]) -> Sampling:
    """Leaves out what is not set. JSON has no infinity, so the largest float stands for it."""
    kept = {key: it for key, it in settings.items() if not (it is None or it is False or it == [])}
    limits = {"Infinity": 3e38, "-Infinity": -3e38, "NaN": 0.0}
    plain: Sampling = json.loads(json.dumps(kept), parse_constant=limits.__getitem__)
    return plain
