"""All that these kernels use of private names, each with its reason."""

from typing import Any

import torch

# Public SDPA gives no log-sum-exp, takes no lengths that vary, and no merged result in backward.
flash_forward = torch.ops.aten._flash_attention_forward
flash_backward = torch.ops.aten._flash_attention_backward
cudnn_forward = torch.ops.aten._scaled_dot_product_cudnn_attention
cudnn_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward

onednn_linear: Any = getattr(torch.ops.mkldnn, "_linear_pointwise", None)
"""The one way to oneDNN's fp32 matmul on ordinary tensors. A build without oneDNN has none."""


def flash4_functions(interface: Any) -> tuple[Any, Any]:
    """Its public function, too, takes no merged result in backward."""
    return interface._flash_attn_fwd, interface._flash_attn_bwd
