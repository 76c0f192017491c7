"""The names that `lightron_core` offers. docs/plugins.md explains them."""

from lightron_core.batches import SIDE, Batch, Places
from lightron_core.boxes import Box
from lightron_core.commands import Trained, evaluate, export, train, verify
from lightron_core.config import Config, parse_config
from lightron_core.config.options import Options
from lightron_core.engine.collectives import (
    InFlight,
    all_gather,
    all_reduce,
    all_to_all,
    copy_to,
    overlapped,
    redistribute,
    reduce_scatter,
    start_all_gather,
    start_all_reduce,
    start_all_to_all,
    start_copy_to,
    start_reduce_scatter,
)
from lightron_core.engine.context import Context
from lightron_core.engine.discovery import import_object
from lightron_core.engine.exports import Export, LazyTensor
from lightron_core.engine.gradients import GradientSum
from lightron_core.engine.group import Group, Handle, Request
from lightron_core.engine.hookspecs import hookimpl
from lightron_core.engine.layout import TOKENS, Axis, Layout, even_share
from lightron_core.engine.ledger import Entry, Ledger, Role
from lightron_core.engine.matrices import WholeMatrices
from lightron_core.engine.mesh import Mesh
from lightron_core.engine.messages import broadcast_value, receive_shapes, send_shapes
from lightron_core.engine.optimizer import Optimizer, Update
from lightron_core.engine.plugin import AxisOptions, Plugin, Trait
from lightron_core.engine.protocols import Chunk
from lightron_core.engine.step import Backward, Step
from lightron_core.errors import LightronError, suggest
from lightron_core.loading.configs import load_config
from lightron_core.model.activations import activate
from lightron_core.model.attention import attend, attend_backward, attend_forward
from lightron_core.model.attention.mask import (
    Mask,
    blank_result,
    merge_result,
    merge_sinks,
    sinks_gradient,
)
from lightron_core.model.attention.module import Attend, Attention
from lightron_core.model.base import Model
from lightron_core.model.compiling import compile_layer
from lightron_core.model.declarations import Recurrence, Region, TokenMixer
from lightron_core.model.decoder import Decoder
from lightron_core.model.embedding import Embedding
from lightron_core.model.experts import ExpertGroups, Experts, read_counts
from lightron_core.model.family import Family
from lightron_core.model.fusing import fused
from lightron_core.model.head import Head
from lightron_core.model.kernels import Kernel, Operation
from lightron_core.model.layers import Layer, Mlp, hidden_norm
from lightron_core.model.linear import Linear
from lightron_core.model.naming import Join, Naming
from lightron_core.model.norm import RmsNorm
from lightron_core.model.objective import Column, Objective, SecondModel, Terms
from lightron_core.model.precision import at_least_fp32
from lightron_core.model.prediction import Prediction, Vocabulary
from lightron_core.model.rotary import Rotary, rotate
from lightron_core.model.routing import MixtureOfExperts
from lightron_core.model.spec import Spec, Unsupported, read_spec
from lightron_core.parameters import Init, declare, name_matches
from lightron_core.run.engine import Engine

__all__ = [
    "SIDE",
    "TOKENS",
    "Attend",
    "Attention",
    "Axis",
    "AxisOptions",
    "Backward",
    "Batch",
    "Box",
    "Chunk",
    "Column",
    "Config",
    "Context",
    "Decoder",
    "Embedding",
    "Engine",
    "Entry",
    "ExpertGroups",
    "Experts",
    "Export",
    "Family",
    "GradientSum",
    "Group",
    "Handle",
    "Head",
    "InFlight",
    "Init",
    "Join",
    "Kernel",
    "Layer",
    "Layout",
    "LazyTensor",
    "Ledger",
    "LightronError",
    "Linear",
    "Mask",
    "Mesh",
    "MixtureOfExperts",
    "Mlp",
    "Model",
    "Naming",
    "Objective",
    "Operation",
    "Optimizer",
    "Options",
    "Places",
    "Plugin",
    "Prediction",
    "Recurrence",
    "Region",
    "Request",
    "RmsNorm",
    "Role",
    "Rotary",
    "SecondModel",
    "Spec",
    "Step",
    "Terms",
    "TokenMixer",
    "Trained",
    "Trait",
    "Unsupported",
    "Update",
    "Vocabulary",
    "WholeMatrices",
    "activate",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "at_least_fp32",
    "attend",
    "attend_backward",
    "attend_forward",
    "blank_result",
    "broadcast_value",
    "compile_layer",
    "copy_to",
    "declare",
    "evaluate",
    "even_share",
    "export",
    "fused",
    "hidden_norm",
    "hookimpl",
    "import_object",
    "load_config",
    "merge_result",
    "merge_sinks",
    "name_matches",
    "overlapped",
    "parse_config",
    "read_counts",
    "read_spec",
    "receive_shapes",
    "redistribute",
    "reduce_scatter",
    "rotate",
    "send_shapes",
    "sinks_gradient",
    "start_all_gather",
    "start_all_reduce",
    "start_all_to_all",
    "start_copy_to",
    "start_reduce_scatter",
    "suggest",
    "train",
    "verify",
]
