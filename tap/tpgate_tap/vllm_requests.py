"""Follows vLLM's requests from its scheduler's output."""

import re
from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

from . import sampling
from .recorder import Recorder
from .recording import Recording
from .request import Segment
from .vllm_adapters import Adapters
from .vllm_blocks import Blocks, Slots, attention_groups, blocks_of, joined

# A request that has this among its `vllm_xargs` asks to be recorded.
ASK = "tpgate_record"
# vLLM adds a sample's number and a random suffix to the id of a response, which in turn is made of
# the client's own. A completion's id also gets the number of its prompt.
ENGINE_ID = re.compile(r"(?:\d+_)?((cmpl-(.*))-\d+|chatcmpl-(.*)|.*)", re.S)


def aliases(request_id: str) -> list[str]:
    found = ENGINE_ID.fullmatch(re.sub(r"-[0-9a-f]{8}$", "", request_id))
    return [it for it in found.groups() if it and it != request_id] if found else []


def has_asked(data: Any) -> bool:
    return bool((getattr(data.sampling_params, "extra_args", None) or {}).get(ASK))


class Live:
    """A request that the engine is working on. `data` is how the scheduler introduced it."""

    def __init__(
        self, recording: Recording, data: Any, engine: "Engine", adapter: dict[str, object] | None
    ) -> None:
        self._recording, self._max_length, self.data = recording, engine.max_length, data
        params = data.sampling_params
        settings = params and sampling.of_vllm(params, engine.unknown_choices)
        most = params and params.max_tokens
        self.request = recording.request(data.req_id, data.prompt_token_ids, settings, most, True)
        self.request.aliases, self.request.has_asked = aliases(data.req_id), has_asked(data)
        self.request.adapter = adapter
        self.blocks: Blocks = []
        # How many positions it has computed since it was last put into the batch.
        self.length = 0
        # Whether a token has been sampled for it since then, and whether that was its last.
        self.has_sampled = self.is_answered = False
        if why := engine.why_unfollowed(data):
            recording.unfollowed(self.request, why)

    def segment(
        self, tokens: list[int], positions: list[int], rows: range, first_row: int
    ) -> Segment:
        """Its tokens at some `rows` of the batch."""
        # The scheduler pads drafts with -1. They are always rejected, as is all that follows.
        end = next((at for at in rows if tokens[at] < 0), rows.stop)
        start, own = positions[rows.start], slice(rows.start, end)
        if positions[own] != list(range(start, start + end - rows.start)):
            self._recording.unfollowed(self.request, "its positions are not consecutive")
        return Segment(self.request, start, tokens[own], list(range(rows.start, end)), first_row)

    def sampled(self, start: int, tokens: list[int]) -> list[int]:
        """Records tokens up to the end of the answer, which the scheduler may run a step beyond.
        Returns those."""
        request, params = self.request, self.data.sampling_params
        if self.is_answered or not tokens or params is None or request.prompt is None:
            return []
        end = min(self._max_length, len(request.prompt) + (params.max_tokens or self._max_length))
        stops = {params.eos_token_id, *(params.stop_token_ids or ())}
        end = min([end, *(at + 1 for at, token in enumerate(tokens, start) if token in stops)])
        self.has_sampled, self.is_answered = True, start + len(tokens) >= end
        kept = tokens[: max(0, end - start)]
        self._recording.sampled(request, start, kept)
        return kept

    def finish(self) -> None:
        """A worker sees a request end by its length or at a stop token. It is not told why any
        other is over, so one that has no other way to stop was aborted. Only the last stage of a
        pipeline can tell."""
        params = self.data.sampling_params
        may_stop = params and (params.stop or getattr(params, "repetition_detection", None))
        is_complete = self.is_answered or bool(may_stop and self.has_sampled)
        self._recording.ended(self.request, is_complete or not self._recording.stage.is_last)


def changes_all_choices(config: Any) -> str | None:
    """What makes this engine choose tokens in a way that the audit does not know."""
    if config.model_config.logits_processors or entry_points(group="vllm.logits_processors"):
        return "a logits processor of the user's"
    if getattr(config, "watermark_config", None) is not None:
        return "a watermark"
    if getattr(config.speculative_config, "rejection_sample_method", None) == "synthetic":
        return "drafts that are accepted at a set rate"
    return None


@dataclass
class Engine:
    """The settings of the engine that decide how its requests are answered."""

    max_length: int
    unknown_choices: str | None
    adapters: Adapters

    @staticmethod
    def of(config: Any, adapters: Adapters) -> "Engine":
        return Engine(config.model_config.max_model_len, changes_all_choices(config), adapters)

    def why_unfollowed(self, data: Any) -> str | None:
        if data.mm_features or data.prompt_embeds is not None:
            return "it has images, audio or embeddings, and the audit starts from token ids"
        return self.adapters.why_unfollowed(data)


class Requests:
    """All the requests of an eager engine."""

    def __init__(self, recorder: Recorder, engine: Engine, config: Any, cache: Any) -> None:
        self._recorder, self._engine = recorder, engine
        specs = [group.kv_cache_spec for group in cache.kv_cache_groups]
        # A recurrent layer's cached state follows from the rows that filled the attention blocks.
        self._groups = attention_groups(cache) or [0]
        block_size = specs[self._groups[0]].block_size if specs else 1
        self._groups = [
            at for at in self._groups if not specs or specs[at].block_size == block_size
        ]
        # With context parallelism, a block of the scheduler's lies on several ranks.
        block_size *= config.parallel_config.decode_context_parallel_size
        self._slots = Slots(cache, self._groups, block_size, config.kv_transfer_config is not None)
        self._live: dict[str, Live] = {}

    def _blocks(self, block_ids: Any) -> Blocks:
        return blocks_of(block_ids, self._groups)

    def _finish(self, live: Live) -> None:
        live.request.is_running_elsewhere = False
        live.finish()

    def schedule(self, output: Any) -> None:
        for finished in output.finished_req_ids:
            if live := self._live.pop(finished, None):
                self._finish(live)
        for new in output.scheduled_new_reqs:
            # The V2 runner is sent a preempted request as a new one.
            known = self._live.get(new.req_id)
            if known is None or known.data.prompt_token_ids != new.prompt_token_ids:
                if known is not None:
                    self._finish(known)
                adapter = self._engine.adapters.of(new)
                known = self._live[new.req_id] = Live(self._recorder, new, self._engine, adapter)
                known.request.is_running_elsewhere = self._recorder.stage.count > 1
            known.blocks, known.length, known.has_sampled = self._blocks(new.block_ids), 0, False
        cached = output.scheduled_cached_reqs
        for request_id, block_ids in zip(cached.req_ids, cached.new_block_ids, strict=True):
            # One that began before the recording did is left out.
            if (live := self._live.get(request_id)) is None:
                self._slots.forget(self._blocks(block_ids))
                continue
            if request_id in cached.resumed_req_ids:
                live.blocks, live.length, live.has_sampled = self._blocks(None), 0, False
            live.blocks = joined(live.blocks, self._blocks(block_ids))
        for source, target in getattr(output, "kv_cache_block_copies", None) or []:
            self._slots.copy(source, target)

    def segments(
        self, ids: list[str], edges: list[int], tokens: list[int], positions: list[int]
    ) -> list[Segment]:
        """`edges` divide the batch's tokens and positions among the requests."""
        segments, hits, row = [], [], self._recorder.served.tokens
        for request_id, first, end in zip(ids, edges, edges[1:], strict=False):
            if first == end or (live := self._live.get(request_id)) is None:
                continue
            if self._engine.adapters.has_changed(live.data, live.request.adapter):
                live.request.cut()
            segment = live.segment(tokens, positions, range(first, end), row)
            if not segment.tokens:
                continue
            if live.length == 0 and segment.start > 0:
                hits.append((segment, live))
            live.length, row = segment.start + len(segment.tokens), row + len(segment.tokens)
            segments.append((segment, live))
        for segment, live in sorted(segments, key=lambda pair: pair[0].start):
            self._slots.store(live.blocks, segment)
        # A request can hit blocks that another request fills in the same step.
        for segment, live in hits:
            segment.cached, segment.cached_in_layers = self._slots.prefix(
                live.blocks, segment.start, live.request.prompt or []
            )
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
        if live := self._live.get(request_id):
            live.sampled(start, tokens)
            if live.is_answered:
                live.finish()
