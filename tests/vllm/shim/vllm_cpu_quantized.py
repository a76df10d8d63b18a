"""Plain PyTorch for the kernels of vLLM's quantised layers. The layers themselves stay vLLM's."""

import os
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear as torch_linear
from torch.nn.functional import silu

FP8, BLOCK = torch.float8_e4m3fn, 128
# The weights that have been unpacked to fp32, by their addresses. None changes once it is loaded.
UNPACKED: dict[int, Tensor] = {}


def to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-448, 448).to(FP8)


def with_scales(x: Tensor, scales: Tensor) -> Tensor:
    """Each scale is for a block of the matrix."""
    blocks = x.float().view(len(scales), len(x) // len(scales), scales.shape[1], -1)
    return (blocks * scales[:, None, :, None]).view(x.shape)


def unpacked(weight: Tensor) -> Tensor:
    if weight.data_ptr() not in UNPACKED:
        UNPACKED[weight.data_ptr()] = weight.float().contiguous()
    return UNPACKED[weight.data_ptr()]


@torch.library.custom_op("shim::fp8_product", mutates_args=())
def unscaled_product(x: Tensor, weight: Tensor) -> Tensor:
    return torch_linear(x.float(), unpacked(weight.T))


unscaled_product.register_fake(lambda x, w: x.new_empty(len(x), w.shape[1], dtype=torch.float32))


def fp8_product(x: Tensor, weight: Tensor, **how: Any) -> Tensor:
    """Stands in for `torch._scaled_mm`, which is slow on a CPU. Its weight is [input, output]."""
    if how["scale_b"].dim() == 2:
        product = with_scales(x, how["scale_a"]) @ with_scales(weight.T, how["scale_b"].T).T
    else:
        product = unscaled_product(x, weight) * how["scale_a"] * how["scale_b"]
    return (product if how.get("bias") is None else product + how["bias"]).to(how["out_dtype"])


def int4_product(
    x: Tensor,
    words: Tensor,
    out: Tensor,
    scales: Tensor,
    zeros: Tensor | None,
    bias: Tensor | None,
    *_: Any,
) -> None:
    """Each row of `words` has 16 outputs, for one input after another. As Marlin does, this rounds
    each weight to the input's type."""

    def fields(packed: Tensor) -> Tensor:
        return ((packed[..., None] >> torch.arange(0, 32, 4)) & 15).flatten(-2)

    if words.data_ptr() not in UNPACKED:
        values = fields(words).unflatten(1, (-1, 16)).transpose(0, 1).flatten(1)
        groups = values.unflatten(0, (len(scales), -1)) - (
            8 if zeros is None else fields(zeros)[:, None]
        )
        UNPACKED[words.data_ptr()] = (groups * scales[:, None]).flatten(0, 1).T.float().contiguous()
    wide_bias = None if bias is None else bias.float()
    out.copy_(torch_linear(x.float(), UNPACKED[words.data_ptr()], wide_bias))


def attend_in_fp8(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float, **_: Any
) -> Tensor:
    """It rounds the weights of the values to FP8, as a GPU's kernel for such queries does."""
    k, v = (it.repeat_interleave(q.shape[1] // it.shape[1], 1) for it in (k, v))
    scores = (scale * q @ k.mT).masked_fill(~visible, -torch.inf)
    weights = 256 * (scores - scores.amax(-1, keepdim=True)).exp()
    return to_fp8(weights).float() @ v / weights.sum(-1, keepdim=True)


def by_groups(x: Tensor) -> Tensor:
    """What a tensor stands for once each group of its channels is in FP8."""
    groups = x.float().unflatten(1, (-1, BLOCK))
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / 448
    return (to_fp8(groups / scales).float() * scales).flatten(1)


def mix_fp8_experts(
    experts: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    **_: Any,
) -> None:
    """It quantises both products' inputs, as the kernel in Triton does on a GPU."""
    chosen, x = topk_ids if expert_map is None else expert_map[topk_ids], by_groups(hidden_states)
    total = torch.zeros_like(x)
    for expert in range(len(w1)):
        rows, choice = (chosen == expert).nonzero(as_tuple=True)
        first, second = (
            with_scales(it[expert], scales[expert])
            for it, scales in [(w1, experts.w1_scale), (w2, experts.w2_scale)]
        )
        gate, up = torch_linear(x[rows], first).to(output.dtype).chunk(2, -1)
        total[rows] += (
            torch_linear(by_groups(silu(gate) * up), second) * topk_weights[rows, choice, None]
        )
    output.copy_(total)


def use_powers_of_two(kernel: Any) -> None:
    """Makes a kernel for blocks change its scales with vLLM's code for DeepGEMM."""
    from vllm.model_executor.layers.quantization.utils.fp8_utils import requant_weight_ue8m0_inplace

    def process(self: Any, layer: Any) -> None:
        params = self._get_layer_params(layer)
        params.block_scale.data = params.block_scale.data.float()
        requant_weight_ue8m0_inplace(params.weight.data, params.block_scale.data)
        self.use_deep_gemm_e8m0 = self.quant_fp8.use_ue8m0 = True

    kernel.process_weights_after_loading = process


def register() -> None:
    from vllm.model_executor.kernels import linear
    from vllm.model_executor.kernels.linear.scaled_mm import pytorch
    from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUExpertsFp8
    from vllm.platforms import PlatformEnum
    from vllm.v1.attention.backends import cpu_attn

    torch._scaled_mm = fp8_product
    torch.ops._C.cpu_gemm_wna16 = int4_product
    torch.ops._C.convert_weight_packed = lambda weight: weight
    torch.ops._C.static_scaled_fp8_quant = lambda out, x, scale, _: out.copy_(
        to_fp8(x.float() / scale)
    )
    of_blocks = pytorch.BlockWiseTorchFP8ScaledMMLinearKernel
    of_blocks.is_supported = classmethod(lambda *_: (True, None))
    linear._POSSIBLE_FP8_BLOCK_KERNELS[PlatformEnum.CPU] = [of_blocks]
    CPUExpertsFp8._supports_current_device, CPUExpertsFp8.apply = (
        staticmethod(lambda: True),
        mix_fp8_experts,
    )
    # The real kernels need AVX-512 for a cache in FP8.
    choose = cpu_attn._get_attn_isa
    cpu_attn._get_attn_isa = lambda dtype, block, head=None, *_, **__: choose(dtype, block, head)
    if os.environ.get("CPU_SHIM_HAS_POWERS_OF_TWO") == "1":
        use_powers_of_two(of_blocks)
    if os.environ.get("CPU_SHIM_QUANTIZES_QUERIES") == "1":
        cpu_attn.CPUAttentionBackendImpl.supports_quant_query_input = True
