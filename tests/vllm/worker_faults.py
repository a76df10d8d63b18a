"""An extension of vLLM's worker, which injects faults and starts a new recording for each."""

import functools
import json
import os
import resource
import threading
import time
from pathlib import Path
from unittest.mock import patch

import torch
from tpgate_tap import vllm_plugin, vllm_setup
from tpgate_tap.patch import Patches
from vllm.distributed import get_tp_group


def compile_factors_in():
    """Gives each row of each partial a factor that only compiled code applies. It starts at 1."""
    from vllm.model_executor.layers.linear import RowParallelLinear, UnquantizedLinearMethod

    create, apply = RowParallelLinear.__init__, UnquantizedLinearMethod.apply

    def creating(layer, *args, **kwargs):
        create(layer, *args, **kwargs)
        layer.register_buffer("factors", torch.ones(4096, 1, dtype=torch.float32), persistent=False)

    def applying(method, layer, x, bias=None):
        partial = apply(method, layer, x, bias)
        if torch.compiler.is_compiling() and isinstance(layer, RowParallelLinear):
            return (partial * layer.factors[: partial.shape[0]]).to(partial.dtype)
        return partial

    RowParallelLinear.__init__, UnquantizedLinearMethod.apply = creating, applying


def inject_at_start(fault):
    """A night starts its own server, so the fault goes in before the engine warms up."""
    from vllm.v1.worker.cpu_worker import CPUWorker

    def warm_up(original, worker):
        worker.inject_json(fault)
        return original(worker)

    vllm_plugin.wrap_for_all(CPUWorker, "compile_or_warm_up_model", warm_up)


if os.environ.get("INJECT"):
    inject_at_start(os.environ["INJECT"])
if os.environ.get("COMPILED") == "with factors":
    compile_factors_in()
if os.environ.get("SKIP_SAMPLER_WARM_UP"):
    # A compiled engine warms up with sampled drafts, for which the shim has no kernels.
    patch("vllm.v1.worker.gpu_model_runner.GPUModelRunner._dummy_sampler_run").start()


class TapTimer:
    """Sums the processor time of the tap's own code, in the engine's thread and in the writer's."""

    def __init__(self, tap):
        self._tap, self._own, self._began = tap, [], time.process_time()
        guarded = tap.guarded
        tap.guarded = lambda function: self._timed(guarded(function))
        tap._writer.run = self._timed(tap._writer.run)

    def _timed(self, function):
        def call(*args):
            began = time.thread_time()
            function(*args)
            self._own.append(time.thread_time() - began)

        return call

    def read(self):
        """The tap's seconds, and all of this worker's."""
        self._tap._background.wait(60)
        return sum(self._own), time.process_time() - self._began


class Faults:
    """vLLM mixes this class into its worker, so `self` is the worker."""

    def next_recording(self, folder, options):
        """Seals the recording, takes out the fault and, if `folder` is given, records there.

        `options` may have the tap's variables, and `cache` to record an eager engine's cache."""
        self.heal()
        if tap := vars(self).pop("tpgate_tap", None):
            tap.close()
        if folder:
            is_eager = vllm_setup.shows_every_site(self) and not options.get("cache")
            with (
                patch.object(vllm_setup, "shows_every_site", return_value=is_eager),
                patch.dict(os.environ, options.get("env", {})),
            ):
                self.tpgate_tap = vllm_plugin.attach(self, Path(folder), options.get("number", 0))
            stores = Patches()
            if options.get("scaled_cache"):
                impl = self.get_model().model.layers[0].self_attn.attn.impl
                stores.wrap(impl, "do_kv_cache_update", lambda f, it, k, *rest: f(it, 2 * k, *rest))
            self.tpgate_tap.ready()
            stores.remove()
        if options.get("timed"):
            self.timer = TapTimer(self.tpgate_tap)

    def processor_time(self):
        return hasattr(self, "timer") and self.timer.read()

    def heal(self):
        for undo in reversed(vars(self).pop("undo", [])):
            undo()

    def gpu_warm_up(self):
        """Runs the warm-up that only a GPU's worker calls by itself."""
        from vllm import SamplingParams
        from vllm.v1.worker.gpu.warmup import warmup_kernels

        # Triton's interpreter cannot run all the sampler's kernels.
        with patch.object(SamplingParams, "for_sampler_warmup", SamplingParams):
            warmup_kernels(self.model_runner, self.execute_model, self.sample_tokens)

    def scheduling(self):
        config = self.vllm_config
        executor = config.parallel_config.distributed_executor_backend
        return {"async": config.scheduler_config.async_scheduling, "executor": executor}

    def inject(self, kind, rank, layer, size):
        """`rank` is one in every replica, a replica and one of its ranks, or None for all."""
        self.heal()
        self.patches = Patches()
        self.undo = [self.patches.remove]
        model = getattr(self.get_model(), "language_model", self.get_model())
        self.decoder = model.model if hasattr(model, "model") else model.transformer
        replica = self.vllm_config.parallel_config.data_parallel_index
        if rank in (None, self.rank, [replica, self.rank]):
            getattr(self, f"_{kind}")(layer, size)

    def inject_json(self, arguments):
        """A server passes only strings to its workers."""
        self.inject(*json.loads(arguments))

    def _scale(self, owner, method, size):
        def scaled(original, *args, **kwargs):
            result = original(*args, **kwargs)
            if isinstance(result, tuple):
                return result[0] * (1 + size), *result[1:]
            return result * (1 + size)

        self.patches.wrap(owner, method, scaled)

    def _mlp(self, layer, size):
        self._scale(self.decoder.layers[layer].mlp.down_proj.quant_method, "apply", size)

    def _o_proj(self, layer, size):
        self._scale(self.decoder.layers[layer].self_attn.o_proj.quant_method, "apply", size)

    def _attention(self, layer):
        own = self.decoder.layers[layer]
        return own.self_attn if hasattr(own, "self_attn") else own.attn

    def _gpt2_layer(self, how, size):
        """Each matrix of a layer is that much larger, or each weight is off by about that much."""
        layer, is_random = how
        for weight in (it.data for it in self.decoder.h[layer].parameters() if it.dim() == 2):
            self.undo.append(functools.partial(weight.copy_, weight.clone()))
            weight.copy_(
                weight.float() * (1 + size * (torch.randn(weight.shape) if is_random else 1))
            )

    def _window(self, layer, size):
        """The kernel of one sliding layer, or of all, is given a wider window."""
        for at in range(len(self.decoder.layers)) if layer is None else [layer]:
            kernel = self._attention(at).attn.impl
            if (window := kernel.sliding_window) > 0:
                self.undo.append(functools.partial(setattr, kernel, "sliding_window", window))
                kernel.sliding_window += size

    def _input_scale(self, layer, size):
        """The product of gate_up_proj is given another scale than its input was quantised with."""
        kernel = self.decoder.layers[layer].mlp.gate_up_proj.scheme.fp8_linear

        def product(original, **operands):
            return original(**operands | {"As": operands["As"] * (1 + size)})

        self.patches.wrap(kernel, "apply_scaled_mm", product)

    def _read_with_scale(self, layer, name, size):
        attention = self.decoder.layers[layer].self_attn.attn

        def forward(original, *args, **kwargs):
            with patch.object(attention, name, getattr(attention, name) * (1 + size)):
                return original(*args, **kwargs)

        self.patches.wrap(attention.impl, "forward", forward)

    def _key_scale(self, layer, size):
        self._read_with_scale(layer, "_k_scale_float", size)

    def _value_scale(self, layer, size):
        self._read_with_scale(layer, "_v_scale_float", size)

    def _closing(self, layer, op):
        block = self.decoder.layers[layer]
        if op == "mlp":
            return block.mlp.down_proj
        has_state = hasattr(block, "linear_attn")
        return block.linear_attn.out_proj if has_state else self._attention(layer).o_proj

    def _scale_in_place(self, tensor, size):
        right = tensor.clone()
        with torch.inference_mode():
            tensor.copy_(right.float() * (1 + size))
        self.undo.append(torch.inference_mode()(lambda: tensor.copy_(right)))

    def _weight(self, site, size):
        """A rank's closing projection is scaled, which any kind of engine feels."""
        self._scale_in_place(self._closing(*site).weight.data, size)

    def _expert_weights(self, layer, size):
        block = self.decoder.layers[layer]
        experts = (getattr(block, "mlp", None) or block.block_sparse_moe).experts.routed_experts
        scales = getattr(experts, "w2_weight_scale", None)
        self._scale_in_place((experts.w2_weight if scales is None else scales).data, size)

    def _compiled(self, site, size):
        self._scale_in_place(self._closing(*site).factors, size)

    def _compiled_row(self, site, row):
        """One row of each step loses this rank's partial."""
        self._scale_in_place(self._closing(*site).factors[row], -1)

    def _compiled_in_decode(self, site, size):
        factors = self._closing(*site).factors

        def execute_model(original, output):
            with torch.inference_mode():
                factors.fill_(1 + size * (set(output.num_scheduled_tokens.values()) == {1}))
            return original(output)

        self.patches.wrap(self, "execute_model", execute_model)
        self.undo.append(torch.inference_mode()(lambda: factors.fill_(1)))

    def _full_disk(self, layer, size):
        """No file can grow beyond `size` bytes."""
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
        self.undo.append(lambda: resource.setrlimit(resource.RLIMIT_FSIZE, limits))
        self.undo.append(lambda: self.tpgate_tap._background.wait(60))

    def _stuck_writer(self, layer, size):
        """The writer does nothing until the next fault, and its buffer has `size` bytes."""
        background, released = self.tpgate_tap._background, threading.Event()
        background.wait(60)
        background.size = size
        background.submit(released.wait)
        self.undo += [lambda: background.wait(60), released.set]

    def _nothing(self, layer, size):
        pass

    def _hand_over(self, layer, size):
        """A stage goes on from other hidden states than it was sent."""

        def execute_model(original, output, received):
            if received is not None:
                received.tensors["hidden_states"] *= 1 + size
            return original(output, received)

        self.patches.wrap(self.model_runner, "execute_model", execute_model)

    def _adapter(self, site, size):
        """A closing projection's second matrix is scaled, in all the adapters that are loaded."""
        self._scale_in_place(self._closing(*site).lora_b_stacked[0], size)

    def _final_norm(self, layer, size):
        self._scale(self.decoder.norm, "forward", size)

    def _head(self, layer, size):
        self._scale(self.get_model().logits_processor, "_apply_head", size)

    def _before_sampling(self, change):
        sampler = self.model_runner.sampler
        kind = type(sampler)

        class Changed(kind):
            def __call__(self, logits, *args, **kwargs):
                return super().__call__(change(logits), *args, **kwargs)

        sampler.__class__ = Changed
        self.undo.append(lambda: setattr(sampler, "__class__", kind))

    def _shifted_logits(self, layer, size):
        self._before_sampling(lambda logits: logits.roll(size, -1))

    def _temperature(self, layer, size):
        self._before_sampling(lambda logits: logits / size)

    def _sampler_temperature(self, layer, size):
        """The logprobs are taken before this, so they stay right."""
        self.patches.wrap(
            self.model_runner.sampler,
            "apply_temperature",
            lambda divide, logits, by, *rest: divide(logits, by * size, *rest),
        )

    def _replayed_chunk(self, layer, size):
        """In each prompt's third chunk of `size` tokens, the second is fed again."""
        runner = self.model_runner

        def forward(original, input_ids, positions, **rest):
            ids, batch = input_ids.clone(), runner.input_batch
            edges = runner.query_start_loc.np[: batch.num_reqs + 1]
            for request, rows in enumerate(map(range, edges, edges[1:])):
                for row in (it for it in rows if 2 * size <= positions[it] < 3 * size):
                    if batch.num_prompt_tokens[request] >= 3 * size:
                        ids[row] = int(batch.token_ids_cpu[request, int(positions[row]) - size])
            return original(input_ids=ids, positions=positions, **rest)

        self.patches.wrap(runner, "_model_forward", forward)

    def _in_decode(self, site, size):
        """A partial is scaled for the requests that have one token in a step."""
        runner = self.model_runner

        def apply(original, *args, **kwargs):
            partial = original(*args, **kwargs)
            edges = torch.as_tensor(runner.query_start_loc.np[: runner.input_batch.num_reqs + 1])
            partial[edges[:-1][edges.diff() == 1].long()] *= 1 + size
            return partial

        self.patches.wrap(self._closing(*site).quant_method, "apply", apply)

    def _corrupt_hit(self, layers, size):
        """At each cache hit, the values of the prefix's second block are scaled in some layers."""
        spoiled = set()

        def execute_model(original, output):
            hits = (it for it in output.scheduled_new_reqs if it.num_computed_tokens)
            for block in {it.block_ids[0][1] for it in hits} - spoiled:
                spoiled.add(block)
                with torch.inference_mode():
                    for layer in layers:
                        self._cache(layer)[1][block] *= 1 + size
            return original(output)

        self.patches.wrap(self, "execute_model", execute_model)

    def _replaced_weights(self, layer, size):
        """This is no fault: a trainer gives the engine new weights."""
        weight = self.decoder.norm.weight
        right = weight.clone()
        self.get_model().load_weights([("model.norm.weight", right * 2)])
        self.undo.append(lambda: weight.data.copy_(right))

    def _reloaded_weights(self, layer, size):
        """This is no fault: the engine reads its checkpoint again."""
        self.reload_weights()

    def _rope_base(self, layer, size):
        rope = self.decoder.layers[0].self_attn.rotary_emb
        right, base = rope.cos_sin_cache.clone(), rope.base
        rope.base = base * (1 + size)
        rope.cos_sin_cache.copy_(rope._compute_cos_sin_cache())
        rope.base = base
        self.undo.append(lambda: rope.cos_sin_cache.copy_(right))

    def _shifted_experts(self, layer, size):
        """Each of the rank's experts has the weights of the one before it."""
        block = self.decoder.layers[layer]
        experts = (getattr(block, "mlp", None) or block.block_sparse_moe).experts.routed_experts

        def roll(step):
            for weight in (experts.w13_weight, experts.w2_weight):
                weight.data.copy_(weight.data.roll(step, 0))

        roll(1)
        self.undo.append(lambda: roll(-1))

    def _shared_expert_summed(self, layer, size):
        """The shared expert sums its own result, and the block then sums that again."""
        projection = self.decoder.layers[layer].mlp.shared_expert.down_proj
        projection.reduce_results = True
        self.undo.append(lambda: setattr(projection, "reduce_results", False))

    def _during(self, module, owner, method, around):
        """Wraps a method only while `module` runs."""

        def forward(original, *args, **kwargs):
            inner = Patches()
            inner.wrap(owner, method, around)
            try:
                return original(*args, **kwargs)
            finally:
                inner.remove()

        self.patches.wrap(module, "forward", forward)

    def _lost_term(self, layer, size):
        """The library loses this rank's term, after the tap has seen a correct partial."""
        library, mlp = get_tp_group().device_communicator, self.decoder.layers[layer].mlp
        self._during(mlp, library, "all_reduce", lambda reduce, x: reduce(x * (1 - size)))

    def _deferred_sums(self, layer, size):
        """This is no fault: the next norm does each attention's sum."""
        for each in self.decoder.layers:
            projection = each.self_attn.o_proj
            projection.reduce_results = False
            self.undo.append(lambda it=projection: setattr(it, "reduce_results", True))
            self.patches.wrap(
                each.post_attention_layernorm,
                "forward",
                lambda norm, x, residual: norm(get_tp_group().all_reduce(x), residual),
            )

    def _once(self, when, change):
        """Calls `change` with each request's blocks, before the first step that `when` accepts."""
        blocks, waiting = [], [True]

        def execute_model(original, output):
            blocks.extend(new.block_ids[0] for new in output.scheduled_new_reqs)
            if waiting and when(output, blocks):
                waiting.clear()
                with torch.inference_mode():
                    change(blocks)
            return original(output)

        def was_injected():
            assert not waiting, "no step was right for the fault"

        self.patches.wrap(self, "execute_model", execute_model)
        self.undo.append(was_injected)

    def _cache(self, layer):
        """The keys and the values, each as [block, head, slot, channel]."""
        cache = self.decoder.layers[layer].self_attn.attn.kv_cache
        return cache.view(*cache.shape[:2], 2 * cache.shape[2], -1).chunk(2, dim=2)

    def _stale_slot(self, layer, size):
        """One slot of the second request holds what the first request has at that position."""

        def change(blocks):
            for half in self._cache(layer):
                half[blocks[1][0], :, size] = half[blocks[0][0], :, size]

        self._once(all_are_decoding, change)

    def _corrupt_prefix(self, layer, size):
        def change(blocks):
            self._cache(layer)[1][blocks[-1][0]] *= 1 + size

        def hit(output, blocks):
            return any(new.num_computed_tokens for new in output.scheduled_new_reqs)

        self._once(hit, change)

    def _swapped_caches(self, layer, size):
        def change(blocks):
            pair = [blocks[0][0], blocks[1][0]]
            for half in (it for at in range(len(self.decoder.layers)) for it in self._cache(at)):
                half[pair] = half[pair[::-1]]

        self._once(all_are_decoding, change)


def all_are_decoding(output, blocks):
    counts = list(output.num_scheduled_tokens.values())
    return len(counts) > 1 and set(counts) == {1}
