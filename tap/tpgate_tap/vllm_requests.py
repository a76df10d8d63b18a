"""Follows vLLM's requests from its scheduler's output, and which rows its cache blocks hold."""

import os
from dataclasses import dataclass
from typing import Any

from .recorder import Recorder
from .step import Segment

# With any of these set, the token that is taken need not have the largest logit.
CHANGE_THE_CHOICE = (
    "temperature",
    "presence_penalty",
    "frequency_penalty",
    "min_tokens",
    "structured_outputs",
    "logit_bias",
    "allowed_token_ids",
    "bad_words",
    "extra_args",
    "thinking_token_budget",
    "trace_decode_token_ids",
    "watermarking",
)


@dataclass
class Request:
    data: Any
    blocks: list[int]
    # It gets its name in the journal when its first tokens are recorded.
    name: str | None = None
    # How many positions it has computed since it was last put into the batch.
    length: int = 0
    has_stopped: bool = False


def engine_limit(config: Any) -> str | None:
    """Why no request of this engine can be audited, if there is a reason."""
    model, cache = config.model_config, str(config.cache_config.cache_dtype)
    method = str(model.quantization)
    # These quantise only the weights, unless Marlin is told to do more.
    is_weight_only = "awq" in method or "gptq" in method or method == "moe_wna16"
    if model.quantization and (not is_weight_only or os.environ.get("VLLM_MARLIN_INPUT_DTYPE")):
        return f"the engine may quantise activations ({method}), and the audit does not"
    if cache not in ("auto", str(model.dtype).removeprefix("torch.")):
        return f"the engine's KV cache is in {cache}, and the audit's is not"
    return None


class Requests:
    def __init__(self, recorder: Recorder, config: Any, cache_groups: list[Any]) -> None:
        self._recorder, self._config = recorder, config
        specs = [group.kv_cache_spec for group in cache_groups]
        # A recurrent layer's cached state follows from the rows that filled the attention blocks.
        attention = (at for at, spec in enumerate(specs) if "Mamba" not in type(spec).__name__)
        self._group = next(attention, 0)
        self._block_size = specs[self._group].block_size if specs else 1
        self._live: dict[str, Request] = {}
        # For each block of the cache, the recorded row that last wrote each of its slots.
        self._slots: dict[int, dict[int, int]] = {}

    def _blocks(self, block_ids: Any) -> list[int]:
        return list(block_ids[self._group]) if block_ids else []

    def schedule(self, output: Any) -> None:
        for finished in output.finished_req_ids:
            self._live.pop(finished, None)
        for new in output.scheduled_new_reqs:
            # The V2 runner is sent a preempted request as a new one.
            known = self._live.get(new.req_id)
            if known is None or known.data.prompt_token_ids != new.prompt_token_ids:
                known = self._live[new.req_id] = Request(new, [])
                self._recorder.unrecorded["requests"] += 1
            known.blocks, known.length = self._blocks(new.block_ids), 0
        if not self._recorder.recording:
            return
        cached = output.scheduled_cached_reqs
        for request_id, block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            request = self._live[request_id]
            if request_id in cached.resumed_req_ids:
                request.blocks, request.length = [], 0
            request.blocks += self._blocks(block_ids)
        for source, target in getattr(output, "kv_cache_block_copies", None) or []:
            self._slots[target] = dict(self._slots.get(source, {}))

    def _introduce(self, request: Request) -> str:
        data, params = request.data, request.data.sampling_params
        greedy = params is not None and params.repetition_penalty == 1
        greedy = greedy and not any(getattr(params, name, None) for name in CHANGE_THE_CHOICE)
        greedy = greedy and not getattr(self._config.model_config, "logits_processors", None)
        request.name = self._recorder.request(data.req_id, data.prompt_token_ids, greedy)
        self._recorder.unrecorded["requests"] -= 1
        why = engine_limit(self._config)
        if data.mm_features or data.prompt_embeds is not None:
            why = "it has images, audio or embeddings, and the audit starts from token ids"
        elif data.lora_request is not None:
            why = "it uses a LoRA adapter, which the checkpoint does not have"
        if why is not None:
            self._recorder.unfollowed(request.name, why)
        return request.name

    def segments(
        self, ids: list[str], edges: list[int], tokens: list[int], positions: list[int]
    ) -> list[Segment]:
        """`edges` divide the batch's tokens and positions among the requests."""
        segments, hits = [], []
        for request_id, first, end in zip(ids, edges, edges[1:], strict=False):
            if first == end:
                continue
            request, start = self._live[request_id], positions[first]
            segment = Segment(request.name or self._introduce(request), start, tokens[first:end])
            if positions[first:end] != list(range(start, start + end - first)):
                self._recorder.unfollowed(segment.request, "its positions are not consecutive")
            for row, position in enumerate(positions[first:end], first):
                block, offset = divmod(position, self._block_size)
                if block < len(request.blocks):
                    slots = self._slots.setdefault(request.blocks[block], {})
                    slots[offset] = self._recorder.rows_recorded + row
            if request.length == 0 and start > 0:
                hits.append((segment, request))
            request.length = start + end - first
            segments.append(segment)
        # A request can hit blocks that another request fills in the same step.
        for segment, request in hits:
            segment.cached = self._cached_rows(request, segment.start)
        return segments

    def _cached_rows(self, request: Request, length: int) -> list[int]:
        """The rows behind the first positions, or none if the tap has not seen them all."""
        # A connector fills blocks from elsewhere, so the rows that wrote them last mean nothing.
        if self._config.kv_transfer_config is not None:
            return []
        places = (divmod(position, self._block_size) for position in range(length))
        try:
            return [self._slots[request.blocks[block]][offset] for block, offset in places]
        except LookupError:
            return []

    def sampled(self, request_id: str, start: int, tokens: list[int]) -> None:
        """Records tokens up to the end of the answer, which the scheduler may run a step beyond."""
        request = self._live[request_id]
        params, prompt = request.data.sampling_params, request.data.prompt_token_ids
        if request.has_stopped or request.name is None or params is None or prompt is None:
            return
        if params.max_tokens is not None:
            tokens = tokens[: max(0, len(prompt) + params.max_tokens - start)]
        stops = {params.eos_token_id, *(params.stop_token_ids or ())}
        if ends := [at for at, token in enumerate(tokens) if token in stops]:
            tokens, request.has_stopped = tokens[: ends[0] + 1], True
        self._recorder.sampled(request.name, start, tokens)
