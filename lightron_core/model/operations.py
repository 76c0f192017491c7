"""The operations of the core's blocks, each with what a kernel for it must be.

`operation.plain` is the reference. The blocks call each from their own forward and backward, so a
kernel needs no autograd.
"""

from lightron_core.model import activations, experts, head, linear, rotary
from lightron_core.model.attention import table

attention = table.ATTENTION
"""An object with `forward` and `backward` as `attend_forward` and `attend_backward`."""
capped_attention = table.CAPPED_ATTENTION
"""The same, for a mask with a `cap`."""
gating = activations.GATING
"""Two functions: (activation, gate, up) to the product, and with its gradient to theirs."""
rotation = rotary.ROTATION
"""(x [rows, length, heads, d], cos, sin, direction) to a new `x`, turned forward (1) or back (-1).

Channel i pairs with i + d / 2. `cos` and `sin` are [rows, length, 1, d / 2].
"""
products = linear.PRODUCTS
"""From (x, weight) to the `matmul` for the three products of that linear layer."""
thin_product = linear.THIN_PRODUCT
"""(x, weight) to `x @ weight.T`, for the few tokens of a pass in sampling."""
accumulation = linear.ACCUMULATION
"""(total in fp32, left, right, scale) to `total` with `scale * left @ right` added in place."""
logits = head.LOGITS
"""(out [tokens, vocab], x, matrix) to `out`, filled with `x @ matrix.T`."""
loss = head.LOSS
"""(logits, target, whether it is in this slice, combine, scale) to the loss and its gradient."""
grouped_experts = experts.GROUPED
"""True, if the device has torch's grouped matmul."""
expert_sums = experts.EXPERT_SUMS
"""(totals, products, counts): adds the products of the experts that have tokens."""
