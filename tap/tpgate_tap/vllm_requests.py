"""Follows vLLM's requests from its scheduler's output."""

from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from . import sampling
from .recorder import Recorder
from .request import Request, Segment
from .vllm_blocks import Slots


@dataclass
class Live:
    data: Any
    request: Request
    blocks: list[int]
    # How many positions it has computed since it was last put into the batch.
    length: int = 0
    # Whether a token has been sampled for it since then.
    has_sampled: bool = False


def changes_all_choices(config: Any) -> str | None:
    """What makes this engine choose tokens in a way that the audit does not know."""
    if config.model_config.logits_processors or entry_points(group="vllm.logits_processors"):
        return "a logits processor of the user's"
    if getattr(config, "watermark_config", None) is not None:
        return "a watermark"
    if getattr(config.speculative_config, "rejection_sample_method", None) == "synthetic":
        return "drafts that are accepted at a set rate"
    return None


class Requests:
    def __init__(self, recorder: Recorder, config: Any, cache: Any) -> None:
        self._recorder, self._max_length = recorder, config.model_config.max_model_len
        self._unknown_choices = changes_all_choices(config)
        specs = [group.kv_cache_spec for group in cache.kv_cache_groups]
        # A recurrent layer's cached state follows from the rows that filled the attention blocks.
        attention = (at for at, spec in enumerate(specs) if "Mamba" not in type(spec).__name__)
        self._group = next(attention, 0)
        block_size = specs[self._group].block_size if specs else 1
        self._slots = Slots(cache.num_blocks, block_size, config.kv_transfer_config is not None)
        self._live: dict[str, Live] = {}

    def _blocks(self, block_ids: Any) -> list[int]:
        return list(block_ids[self._group]) if block_ids else []

    def schedule(self, output: Any) -> None:
        for finished in output.finished_req_ids:
            if live := self._live.pop(finished, None):
                self._finished(live)
        for new in output.scheduled_new_reqs:
            # The V2 runner is sent a preempted request as a new one.
            known = self._live.get(new.req_id)
            if known is None or known.data.prompt_token_ids != new.prompt_token_ids:
                if known is not None:
                    self._finished(known)
                known = self._live[new.req_id] = Live(new, self._introduce(new), [])
            known.blocks, known.length, known.has_sampled = self._blocks(new.block_ids), 0, False
        cached = output.scheduled_cached_reqs
        for request_id, block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            live = self._live[request_id]
            if request_id in cached.resumed_req_ids:
                live.blocks, live.length, live.has_sampled = [], 0, False
            live.blocks += self._blocks(block_ids)
        for source, target in getattr(output, "kv_cache_block_copies", None) or []:
            self._slots.copy(source, target)

    def _finished(self, live: Live) -> None:
        """A worker sees a request end by its length or at a stop token. It is not told why any
        other is over, so one that has no other way to stop was aborted."""
        params = live.data.sampling_params
        may_stop = params and (params.stop or getattr(params, "repetition_detection", None))
        self._recorder.ended(live.request, is_complete=bool(may_stop and live.has_sampled))

    def _introduce(self, data: Any) -> Request:
        params, prompt = data.sampling_params, data.prompt_token_ids
        settings = params and sampling.of_vllm(params, self._unknown_choices)
        most = params and params.max_tokens
        request = self._recorder.request(data.req_id, prompt, settings, most, reports_end=True)
        if data.mm_features or data.prompt_embeds is not None:
            why = "it has images, audio or embeddings, and the audit starts from token ids"
            self._recorder.unfollowed(request, why)
        elif data.lora_request is not None:
            why = "it uses a LoRA adapter, which the checkpoint does not have"
            self._recorder.unfollowed(request, why)
        return request

    def segments(
        self, ids: list[str], edges: list[int], tokens: list[int], positions: list[int]
    ) -> list[Segment]:
        """`edges` divide the batch's tokens and positions among the requests."""
        segments, hits, row = [], [], self._recorder.served.tokens
        for request_id, first, end in zip(ids, edges, edges[1:], strict=False):
            # The scheduler pads drafts with -1. They are always rejected, as is all that follows.
            end = next((at for at in range(first, end) if tokens[at] < 0), end)
            if first == end:
                continue
            live, start = self._live[request_id], positions[first]
            segment = Segment(live.request, start, tokens[first:end], list(range(first, end)), row)
            if positions[first:end] != list(range(start, start + end - first)):
                self._recorder.unfollowed(live.request, "its positions are not consecutive")
            if live.length == 0 and start > 0:
                hits.append((segment, live))
            live.length, row = start + end - first, row + end - first
            segments.append((segment, live))
        for segment, live in sorted(segments, key=lambda pair: pair[0].start):
            self._slots.store(live.blocks, segment)
        # A request can hit blocks that another request fills in the same step.
        for segment, live in hits:
            segment.cached = self._slots.rows(live.blocks, segment.start, live.request.prompt or [])
            if not segment.cached:
                why = "its prefix came from a cache that the tap did not see being filled"
                self._recorder.unfollowed(live.request, why)
        return [segment for segment, _ in segments]

    def end_step(self, ids: list[str]) -> None:
        """A request for an embedding samples nothing, and ends with its prompt."""
        for live in filter(None, map(self._live.get, ids)):
            if live.data.sampling_params is None and live.length >= len(live.request.prompt or ()):
                self._recorder.ended(live.request)

    def sampled(self, request_id: str, start: int, tokens: list[int]) -> None:
        """Records tokens up to the end of the answer, which the scheduler may run a step beyond."""
        live = self._live[request_id]
        request, params = live.request, live.data.sampling_params
        if request.has_ended or not tokens or params is None or request.prompt is None:
            return
        end = min(self._max_length, len(request.prompt) + (params.max_tokens or self._max_length))
        stops = {params.eos_token_id, *(params.stop_token_ids or ())}
        end = min([end, *(at + 1 for at, token in enumerate(tokens, start) if token in stops)])
        live.has_sampled = True
        self._recorder.sampled(request, start, tokens[: max(0, end - start)])
        if start + len(tokens) >= end:
            self._recorder.ended(request)
