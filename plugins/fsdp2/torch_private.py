"""All that this plugin uses of FSDP2's private names, each with its reason."""

from typing import Any

from torch.distributed.fsdp import fully_shard


def _state(module: Any) -> Any:
    return fully_shard.state(module)  # type: ignore[attr-defined]


def drop_gradients(module: Any) -> None:
    """After a pass has raised. `zero_grad` does not reach the gathered weights' gradients."""
    for group in _state(module)._fsdp_param_groups:
        for parameter in group.fsdp_params:
            parameter.sharded_param.grad = parameter.unsharded_accumulated_grad = None
            if hasattr(parameter, "_unsharded_param"):
                parameter._unsharded_param.grad = None


def reduce_after_this_pass(root: Any) -> None:
    """FSDP2 has no public way to reduce gradients that were made outside of autograd."""
    _state(root)._register_root_post_backward_final_callback()
