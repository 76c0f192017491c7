"""For the author of a reporter or a command: runs, and their checkpoints."""

from lightron_core.checkpoint.copies import fault_of_state, weight_checksum
from lightron_core.checkpoint.folder import (
    Checkpoint,
    CheckpointFolder,
    checkpoint_in,
    reading_checkpoint,
)
from lightron_core.checkpoint.linked import as_stored
from lightron_core.checkpoint.origin import Origin
from lightron_core.checkpoint.tensor_files import TypedTensor, write_safetensors
from lightron_core.checkpoint.weights import CheckpointWeights
from lightron_core.commands import Verdict
from lightron_core.config.options import PluginChoice
from lightron_core.config.phases import PhaseSchedule, in_steps
from lightron_core.config.schema import ModelOptions, WandbOptions
from lightron_core.config.training import TrainingOptions
from lightron_core.console import evaluation_line
from lightron_core.data.corpus import Corpus
from lightron_core.data.opening import sampled_document_lengths, short_documents
from lightron_core.data.survey import settle_tower
from lightron_core.engine.messages import read_header
from lightron_core.engine.stack import Stack, changes_model, hooks_of
from lightron_core.engine.trainer import Trainer, declare_layout
from lightron_core.kinds import KINDS
from lightron_core.loading.build import PRECISIONS
from lightron_core.loading.hub import Hub
from lightron_core.loading.settings import position_limit
from lightron_core.loading.source import ModelSource, resolve_model
from lightron_core.model.naming import stored_shapes
from lightron_core.run.assembly import assemble
from lightron_core.run.branching import branch, names_code
from lightron_core.run.capacity import check_batch, check_rank_count, host_memory
from lightron_core.run.choosing import choose_kernels, chosen_config, with_precision
from lightron_core.run.jobs import check_run, run_training
from lightron_core.run.launch import RankFailure, run_ranks
from lightron_core.run.machine import GPU_TFLOPS, peak_flops
from lightron_core.run.metrics import as_line, read_metrics
from lightron_core.run.models import RankModels
from lightron_core.run.preflight import default_ranks, dry_run, pretend_rank
from lightron_core.run.reading import RankData
from lightron_core.run.report_events import Run
from lightron_core.run.reporters import Reporter
from lightron_core.run.resuming import resolve_run_model
from lightron_core.run.scoring import target_logprobs
from lightron_core.run.second_model import attach_second, resolve_second
from lightron_core.run.world import World
from lightron_core.textfile import as_json

__all__ = [
    "GPU_TFLOPS",
    "KINDS",
    "PRECISIONS",
    "Checkpoint",
    "CheckpointFolder",
    "CheckpointWeights",
    "Corpus",
    "Hub",
    "ModelOptions",
    "ModelSource",
    "Origin",
    "PhaseSchedule",
    "PluginChoice",
    "RankData",
    "RankFailure",
    "RankModels",
    "Reporter",
    "Run",
    "Stack",
    "Trainer",
    "TrainingOptions",
    "TypedTensor",
    "Verdict",
    "WandbOptions",
    "World",
    "as_json",
    "as_line",
    "as_stored",
    "assemble",
    "attach_second",
    "branch",
    "changes_model",
    "check_batch",
    "check_rank_count",
    "check_run",
    "checkpoint_in",
    "choose_kernels",
    "chosen_config",
    "declare_layout",
    "default_ranks",
    "dry_run",
    "evaluation_line",
    "fault_of_state",
    "hooks_of",
    "host_memory",
    "in_steps",
    "names_code",
    "peak_flops",
    "position_limit",
    "pretend_rank",
    "read_header",
    "read_metrics",
    "reading_checkpoint",
    "resolve_model",
    "resolve_run_model",
    "resolve_second",
    "run_ranks",
    "run_training",
    "sampled_document_lengths",
    "settle_tower",
    "short_documents",
    "stored_shapes",
    "target_logprobs",
    "weight_checksum",
    "with_precision",
    "write_safetensors",
]
