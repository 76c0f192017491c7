"""Stops set-up where the stack would run a module wrongly."""

from collections.abc import Container

from torch import nn

from lightron_core.engine.context import Context
from lightron_core.engine.layout import Axis
from lightron_core.engine.ledger import Role
from lightron_core.engine.plugin import Plugin
from lightron_core.engine.stack import hooks_of
from lightron_core.errors import LightronError
from lightron_core.model.attention.module import Attention
from lightron_core.model.declarations import Region, TokenMixer
from lightron_core.model.norm import RmsNorm
from lightron_core.model.tower import Tower
from lightron_core.torch_private import count_forward_hooks


def audit(model: nn.Module, ctx: Context, is_plain: bool) -> None:
    """A plugin may handle a plain llama-like decoder without calling `claim`."""
    _check_token_mixers(model, ctx, is_plain)
    if not is_plain:
        _check_cut_weights(model, ctx)
        _check_attachments(model, ctx)


def _check_attachments(model: nn.Module, ctx: Context) -> None:
    modules = list(model.modules())
    for tower in (module for module in modules if isinstance(module, Tower)):
        for axis in ctx.mesh.splitting("weights"):
            if axis.size > 1 and axis.name not in tower.claimed:
                raise _plugin_of(axis, ctx).error("splits weights, and does not claim the tower.")
    looking_ahead = [each for each in modules if isinstance(each, Attention) and each.looks_ahead]
    for plugin in (plugin for plugin in ctx.stack.plugins if not plugin.handles_shared_prompts):
        changed = _changed_by(plugin, ctx, dict(model.named_modules()))
        if any(each.is_replaced and each in changed for each in looking_ahead):
            raise plugin.error(
                "changes attention in which a picture sees itself both ways. A plugin that leaves "
                "masks to `attend_forward` says so with `handles_shared_prompts`."
            )


def _check_token_mixers(model: nn.Module, ctx: Context, is_plain: bool) -> None:
    modules = dict(model.named_modules())
    for path, module in modules.items():
        if not isinstance(module, TokenMixer):
            continue
        is_replaced = isinstance(module, Attention) and module.is_replaced
        has_extras = isinstance(module, Attention) and module.has_extras
        if is_replaced and has_extras and not module.claimed:
            raise LightronError(
                f"plugins: {path} has sinks or a cap, and a plugin changes it without `claim`."
            )
        parent = modules[path.rpartition(".")[0]]
        for axis in ctx.mesh.splitting("sequence"):
            # Only what this axis's own plugin did counts. `recompute` and `fsdp2` wrap layers too.
            own = _changed_by(_plugin_of(axis, ctx), ctx, modules)
            is_wrapped = is_plain and any(_is_wrapped(m) for m in (module, parent) if m in own)
            is_handled = is_wrapped or (is_replaced and not has_extras and module in own)
            if axis.size > 1 and axis.name not in module.claimed and not is_handled:
                raise _plugin_of(axis, ctx).error(
                    f"{path} ({type(module).__name__}) mixes tokens, and this plugin splits the "
                    "sequence without taking charge of it. Use a plugin that does, or split the "
                    "rows."
                )


def _check_cut_weights(model: nn.Module, ctx: Context) -> None:
    paths = {module: path for path, module in model.named_modules()}
    for entry in ctx.ledger.held():
        owner = entry.owner
        region = entry.inside(Region)
        is_cut = entry.view is None and entry.box.sizes != entry.shape
        for axis in entry.axes(Role.CUT):
            if axis.splits != "weights":
                continue
            if isinstance(owner, RmsNorm) and is_cut and not owner.sum:
                raise _plugin_of(axis, ctx).error(
                    f"{paths[owner]} normalises across a dimension that this plugin cuts."
                )
            if region and axis.name not in region.claimed:
                raise _plugin_of(axis, ctx).error(
                    f"{paths[region]} has weights that this plugin cuts, but not its work."
                )


def _plugin_of(axis: Axis, ctx: Context) -> Plugin:
    return next(plugin for plugin in ctx.stack.plugins if plugin.name == axis.name)


def _changed_by(
    plugin: Plugin, ctx: Context, modules: dict[str, nn.Module]
) -> Container[nn.Module]:
    """What a `wrap_model` that surrounds the others has changed is not known, so it may be any."""
    unknown = modules.values() if "wrap_model" in hooks_of(type(plugin)) else ()
    return ctx.changed_by.get(plugin.name, unknown)


def _is_wrapped(module: nn.Module) -> bool:
    replaced = {"forward", "compute"} & set(vars(module))
    return bool(replaced or any(count_forward_hooks(module)))
