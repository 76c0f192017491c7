"""Stops set-up where the stack would run a module wrongly."""

from collections.abc import Iterator

from torch import nn

from lightron_core.engine.context import Context
from lightron_core.engine.layout import Axis
from lightron_core.engine.ledger import Role
from lightron_core.errors import LightronError
from lightron_core.model.attention.module import Attention
from lightron_core.model.declarations import Region, TokenMixer
from lightron_core.model.norm import RmsNorm


def audit(model: nn.Module, ctx: Context, is_plain: bool) -> None:
    """Plugins may handle a plain llama-like decoder without saying so, as release 0.1's do."""
    for axis, path, problem in _problems(model, ctx, is_plain):
        places = {plugin.name: plugin.place for plugin in ctx.stack.plugins}
        raise LightronError(f"{places[axis.name] if axis else 'plugins'}: {path} {problem}")


def _problems(
    model: nn.Module, ctx: Context, is_plain: bool
) -> Iterator[tuple[Axis | None, str, str]]:
    modules = dict(model.named_modules())
    cutting_rows = [axis for axis in ctx.mesh.splitting("sequence") if axis.size > 1]
    for path, module in modules.items():
        kind = type(module).__name__
        has_extras = isinstance(module, Attention) and module.has_extras
        if has_extras and module.is_replaced and not module.claimed:
            yield None, path, "has sinks or a cap, and a plugin changes it without `claim`."
        if isinstance(module, TokenMixer):
            is_plain_attention = isinstance(module, Attention) and not has_extras
            around = [module, modules[path.rpartition(".")[0]]]
            for axis in cutting_rows:
                is_changed = is_plain_attention and module.is_replaced
                is_wrapped = is_plain and any(map(_is_wrapped, around))
                if axis.name not in module.claimed and not is_changed and not is_wrapped:
                    yield (
                        axis,
                        path,
                        (
                            f"({kind}) mixes tokens, and this plugin splits the sequence without "
                            "taking charge of it. Use a plugin that does, or split the rows."
                        ),
                    )

    paths = {module: path for path, module in modules.items()}
    for entry in ctx.ledger.held():
        home = entry.homes[0][0]
        is_cut = entry.view is None and entry.box.sizes != entry.shape
        cutting = [axis for axis in entry.axes(Role.CUT) if axis.splits == "weights"]
        if isinstance(home, RmsNorm) and is_cut and cutting and not is_plain and not home.sum:
            yield cutting[0], paths[home], "normalises across a dimension that this plugin cuts."
        if (region := entry.inside(Region)) and not is_plain:
            for axis in cutting:
                if axis.name not in region.claimed:
                    yield (
                        axis,
                        paths[region],
                        "has weights that this plugin cuts, but not its work.",
                    )


def _is_wrapped(module: nn.Module) -> bool:
    replaced = {"forward", "compute"} & set(vars(module))
    return bool(replaced or module._forward_pre_hooks or module._forward_hooks)
