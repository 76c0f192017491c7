"""One rank of one contender in a race. It runs a step for each line of input, and prints figures.

Peers get fused AdamW, SDPA attention, no KV cache, and one gradient reduction a step if they can.
"""

import json
import sys
import time
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from workloads import PROJECTIONS, Workload, workload

from lightron_core.loading.configs import load_config
from lightron_core.run.machine import peak_memory
from lightron_core.run.world import torchrun_store, world_of

Step = Callable[[int], None]


def lightron(config_path: str) -> Step:
    from lightron_core.api.tools import RankData, RankModels

    world, config = world_of(torchrun_store(600), quiet=False), load_config(config_path)
    models = RankModels(world, config)
    data = RankData(world, config, models)
    models.start_afresh()

    def run(number: int) -> None:
        rows = data.training_rows(number)
        models.trainer.train_step(number, rows, config.training.global_batch_size)

    return run


def _split_tensors(model: Any) -> None:
    from torch.distributed.tensor import Replicate, init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel as Columns
    from torch.distributed.tensor.parallel import RowwiseParallel as Rows
    from torch.distributed.tensor.parallel import parallelize_module

    plan = {f"model.layers.*.self_attn.{x}_proj": Columns() for x in "qkv"} | {
        "model.layers.*.self_attn.o_proj": Rows(),
        "model.layers.*.mlp.gate_proj": Columns(),
        "model.layers.*.mlp.up_proj": Columns(),
        "model.layers.*.mlp.down_proj": Rows(),
        "model.embed_tokens": Rows(input_layouts=Replicate()),
        "lm_head": Columns(use_local_output=False),
    }
    parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)


def _deepspeed(model: Any, batches: list[torch.Tensor]) -> Step:
    import deepspeed

    config = {
        "train_micro_batch_size_per_gpu": len(batches[0]),
        "gradient_accumulation_steps": len(batches),
        "gradient_clipping": 1.0,
        "zero_optimization": {"stage": 1, "reduce_bucket_size": 2**23},
    }
    optimizer = torch.optim.AdamW(model.parameters(), 3e-4, fused=True)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def run(number: int) -> None:
        for ids in batches:
            engine.backward(engine(ids, labels=ids, use_cache=False).loss)
            engine.step()

    return run


def _with_adapters(model: Any, work: Workload) -> Any:
    """In bf16 the frozen weights are loaded in bf16, and peft keeps the adapters in fp32."""
    import peft

    base = model if work.precision == "fp32" or work.is_quantised else model.bfloat16()
    options = peft.LoraConfig(r=work.lora_rank, lora_alpha=16, target_modules=PROJECTIONS)
    return peft.get_peft_model(base, options)


def peer(work: Workload, kind: str, compiled: bool, weights: str) -> Step:
    import transformers
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor.parallel import loss_parallel

    dist.init_process_group("gloo")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**work.model)
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()
    if work.is_quantised:
        how = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.bfloat16}
        model = transformers.AutoModelForCausalLM.from_pretrained(
            weights,
            dtype=torch.bfloat16,
            device_map=work.device,
            quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True, **how),
        ).train()
    elif weights:
        model = transformers.AutoModelForCausalLM.from_pretrained(weights).train()
    else:
        with torch.device(work.device):
            model = transformers.AutoModelForCausalLM.from_config(config)
    rows = torch.tensor(work.examples(), device=work.device)
    own = rows if kind == "tp" else rows.chunk(work.ranks)[dist.get_rank()]
    batches = list(own.split(work.micro_batch))
    positions = torch.stack(
        [torch.cat([torch.arange(n) for n in row]) for row in work.document_lengths()]
    ).to(work.device)
    own_positions = positions if kind == "tp" else positions.chunk(work.ranks)[dist.get_rank()]
    # transformers finds the documents by their positions. Without them it attends across borders.
    keeps_borders = (work.documents or work.real_lengths) and kind != "across"
    inputs = [
        {"input_ids": ids, "labels": ids} | ({"position_ids": own} if keeps_borders else {})
        for ids, own in zip(batches, own_positions.split(work.micro_batch), strict=True)
    ]
    on_gpu = work.device == "cuda"
    if work.lora_rank:
        model = _with_adapters(model, work)
    if compiled:
        for module in [model] if on_gpu or work.lora_rank else model.model.layers:
            module.compile()
    if kind == "deepspeed":
        return _deepspeed(model, batches)
    if kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if kind == "fsdp2":
        for module in (*model.model.layers, model):
            fully_shard(module)
    if kind == "tp":
        _split_tensors(model)
    kinds: dict[type, list[torch.Tensor]] = {}  # fused kernels cannot mix tensors and DTensors
    for parameter in (each for each in model.parameters() if each.requires_grad):
        kinds.setdefault(type(parameter), []).append(parameter)
    optimizer = torch.optim.AdamW([{"params": each} for each in kinds.values()], 3e-4, fused=True)

    def run(number: int) -> None:
        for batch in inputs:
            syncs = kind != "ddp" or batch is inputs[-1]
            with (
                nullcontext() if syncs else model.no_sync(),
                loss_parallel() if kind == "tp" else nullcontext(),
            ):
                with torch.autocast(work.device, torch.bfloat16, enabled=work.precision != "fp32"):
                    loss = model(**batch, use_cache=False).loss
                (loss / len(batches)).backward()
        for parameters in kinds.values():
            torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return run


def main(name: str, kind: str, argument: str, weights: str = "") -> None:
    work = workload(name)
    run = (
        lightron(argument)
        if kind == "lightron"
        else peer(work, kind, argument == "compiled", weights)
    )
    for number, _ in enumerate(sys.stdin, 1):
        start = time.perf_counter()
        run(number)
        if work.device == "cuda":
            torch.cuda.synchronize()
        figures = [time.perf_counter() - start, peak_memory(torch.device(work.device))]
        print(f"\nfigures {json.dumps(figures)}", flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
