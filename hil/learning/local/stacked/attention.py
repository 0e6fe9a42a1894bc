"""Decomposes PyTorch's attention functions into linear layers, matrix products, softmax and dropout, for one device."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from hil.learning.local.stacked.errors import UntraceableModelError

MAX_SCORE_ELEMENTS = {"cpu": 1 << 20, "cuda": 1 << 24}
"""The limit on one device's attention scores in one layer. PyTorch's fused kernel does not store them, so beyond the
limit the loop trainer is faster and needs less memory. Measured on the CPU, and a design choice for CUDA.
"""


def _convert_mask(mask: Tensor, dtype: torch.dtype, excluded_value: bool) -> Tensor:
    """Return `mask` as offsets for the scores. A Boolean mask gives -inf where it equals `excluded_value`, else 0."""
    if mask.dtype != torch.bool:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask if excluded_value else ~mask, -math.inf)


def _compute_weights(
    query: Tensor, key: Tensor, offsets: Tensor | None, dropout_p: float, scale: float | None = None
) -> Tensor:
    """Return `dropout(softmax(scale query key^T + offsets))`. `scale` defaults to `1 / sqrt(head_size)`."""
    if query.shape[:-1].numel() * key.shape[-2] > (max_count := MAX_SCORE_ELEMENTS[query.device.type]):
        raise UntraceableModelError(f"the attention scores of one batch exceed {max_count:,} elements")
    scores = (query * (1 / math.sqrt(query.shape[-1]) if scale is None else scale)) @ key.transpose(-2, -1)
    weights = (scores if offsets is None else scores + offsets).softmax(-1)
    return functional.dropout(weights, dropout_p) if dropout_p else weights


def compute_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Replace `functional.scaled_dot_product_attention`."""
    if enable_gqa:
        key, value = (tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value))
    causal_offsets = None
    if is_causal:
        shape = query.shape[-2], key.shape[-2]
        causal_offsets = torch.full(shape, -math.inf, dtype=query.dtype, device=query.device).triu(1)
    if attn_mask is None:
        return _compute_weights(query, key, causal_offsets, dropout_p, scale) @ value
    offsets = _convert_mask(attn_mask, query.dtype, excluded_value=False)
    offsets = offsets if causal_offsets is None else offsets + causal_offsets
    # PyTorch returns zeros for a query whose keys are all masked, where softmax would return NaN.
    has_no_keys = offsets.isneginf().all(-1, keepdim=True)
    return (_compute_weights(query, key, offsets.masked_fill(has_no_keys, 0), dropout_p, scale) @ value) * ~has_no_keys


def compute_multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    *,
    training: bool,
    key_padding_mask: Tensor | None,
    need_weights: bool,
    attn_mask: Tensor | None,
    use_separate_proj_weight: bool,
    q_proj_weight: Tensor,
    k_proj_weight: Tensor,
    v_proj_weight: Tensor,
    static_k: Tensor | None,
    static_v: Tensor | None,
    average_attn_weights: bool,
    is_causal: bool,
) -> tuple[Tensor, Tensor | None]:
    """Replace `functional.multi_head_attention_forward`, whose inputs are (length, batch_size, feature_count).

    The heads are strided views of the projections. PyTorch's implementation copies them several times.
    """
    if query.ndim != 3 or add_zero_attn or any(tensor is not None for tensor in (bias_k, bias_v, static_k, static_v)):
        raise UntraceableModelError(
            "the model's attention has unbatched inputs, add_bias_kv, add_zero_attn, static_k or static_v"
        )
    if query is key and key is value and not use_separate_proj_weight:
        projections = functional.linear(query.transpose(0, 1), in_proj_weight, in_proj_bias).chunk(3, -1)
    else:
        matrices = (
            (q_proj_weight, k_proj_weight, v_proj_weight) if use_separate_proj_weight else in_proj_weight.chunk(3)
        )
        biases = (None, None, None) if in_proj_bias is None else in_proj_bias.chunk(3)
        projections = tuple(
            functional.linear(sequence.transpose(0, 1), matrix, bias)
            for sequence, matrix, bias in zip((query, key, value), matrices, biases, strict=True)
        )
    query, key, value = (torch.unflatten(tensor, -1, (num_heads, -1)).transpose(1, 2) for tensor in projections)
    # As in PyTorch, the hint `is_causal` replaces `attn_mask` only in this case.
    is_causal = is_causal and key_padding_mask is None and not need_weights
    offsets = None
    if attn_mask is not None and not is_causal:
        offsets = _convert_mask(attn_mask, query.dtype, excluded_value=True)
        offsets = offsets if offsets.ndim == 2 else torch.unflatten(offsets, 0, (-1, num_heads))
    if key_padding_mask is not None:
        padding_offsets = _convert_mask(key_padding_mask, query.dtype, excluded_value=True)[:, None, None]
        offsets = padding_offsets if offsets is None else offsets + padding_offsets
    dropout_p, weights = dropout_p if training else 0.0, None
    if need_weights:
        weights = _compute_weights(query, key, offsets, dropout_p)
        heads = weights @ value
        weights = weights.mean(1) if average_attn_weights else weights
    else:
        heads = compute_attention(query, key, value, offsets, dropout_p, is_causal)
    output = functional.linear(heads.transpose(1, 2).flatten(2), out_proj_weight, out_proj_bias)
    # A dropout draws its mask in memory order, so the trace needs PyTorch's strides. The program skips this copy.
    return output.transpose(0, 1).contiguous(), weights
