"""For the author of a plugin in the stack. docs/plugins.md explains it."""

from lightron_core.batches import Batch, Places
from lightron_core.boxes import Box
from lightron_core.codec import Codec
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
from lightron_core.engine.exports import Export, LazyTensor
from lightron_core.engine.gradients import GradientSum
from lightron_core.engine.group import Group, Handle, Request
from lightron_core.engine.hookspecs import hookimpl
from lightron_core.engine.layout import TOKENS, Axis, Layout, even_share
from lightron_core.engine.ledger import Entry, Ledger, Role
from lightron_core.engine.mesh import Mesh
from lightron_core.engine.messages import broadcast_value, receive_shapes, send_shapes
from lightron_core.engine.plugin import AxisOptions, Plugin, Summary, Trait
from lightron_core.engine.protocols import Chunk
from lightron_core.engine.seam import Seam
from lightron_core.engine.step import Backward, Step
from lightron_core.model import seams
from lightron_core.parameters import name_matches
from lightron_core.torch_private import has_values

__all__ = [
    "TOKENS",
    "Axis",
    "AxisOptions",
    "Backward",
    "Batch",
    "Box",
    "Chunk",
    "Codec",
    "Context",
    "Entry",
    "Export",
    "GradientSum",
    "Group",
    "Handle",
    "InFlight",
    "Layout",
    "LazyTensor",
    "Ledger",
    "Mesh",
    "Places",
    "Plugin",
    "Request",
    "Role",
    "Seam",
    "Step",
    "Summary",
    "Trait",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "broadcast_value",
    "copy_to",
    "even_share",
    "has_values",
    "hookimpl",
    "name_matches",
    "overlapped",
    "receive_shapes",
    "redistribute",
    "reduce_scatter",
    "seams",
    "send_shapes",
    "start_all_gather",
    "start_all_reduce",
    "start_all_to_all",
    "start_copy_to",
    "start_reduce_scatter",
]
