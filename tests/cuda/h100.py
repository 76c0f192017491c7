"""Has Inductor write its code for an H100 that is not there, and Triton compile it to PTX."""

import re
import runpy
from types import SimpleNamespace

import torch

_CARD = SimpleNamespace(
    name="NVIDIA H100",
    gcnArchName="NVIDIA H100",
    major=9,
    minor=0,
    warp_size=32,
    multi_processor_count=132,
    max_threads_per_block=1024,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=64 * 1024,
    shared_memory_per_block=48 * 1024,
    shared_memory_per_block_optin=227 * 1024,
    shared_memory_per_multiprocessor=228 * 1024,
    L2_cache_size=50 * 2**20,
    total_memory=80 * 2**30,
)


def pretend(monkeypatch):
    """Returns a list that gets the source of each graph. The graphs do not run."""
    from torch._dynamo.device_interface import CudaInterface
    from torch._inductor import config, scheduler
    from torch._inductor.graph import GraphLowering
    from torch.utils import _triton

    def answer(owner, **answers):
        for name, value in answers.items():
            function = lambda *_, value=value, **__: value  # noqa: E731
            monkeypatch.setattr(owner, name, staticmethod(function))

    answer(torch.cuda, get_device_properties=_CARD, get_device_capability=(9, 0), current_device=0)
    answer(torch.cuda, get_device_name=_CARD.name)
    answer(CudaInterface, get_device_properties=_CARD, get_compute_capability=90, current_device=0)
    answer(CudaInterface, is_bf16_supported=True)
    answer(CudaInterface.Worker, get_device_properties=_CARD)
    answer(_triton, has_triton=True, triton_hash_with_backend="none")
    answer(scheduler, has_triton=True)
    config.compile_threads = 1
    config.fx_graph_cache = config.joint_graph_constant_folding = False
    torch._functorch.config.enable_autograd_cache = False
    sources = []

    def write_only(graph):
        sources.append(graph.codegen()[0].value)
        [output] = graph.module.graph.find_nodes(op="output")
        results = [torch.empty(1, 1) for _ in output.args[0]]
        return SimpleNamespace(call=lambda _: results, key="none", __file__="/dev/null")

    monkeypatch.setattr(GraphLowering, "compile_to_module", write_only)
    return sources


def ptx_of(source, folder, monkeypatch):
    """For each kernel of a graph, under the first launch settings that Inductor would try."""
    import triton
    from torch._inductor.runtime import triton_helpers, triton_heuristics
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    found = []

    def compile_now(size_hints, configs, triton_meta, *_, **__):
        def decorate(kernel):
            first, meta = configs[0], triton_meta
            constants = meta["constants"] | first.kwargs
            parsed = ASTSource(kernel, meta["signature"], constants, meta["configs"][0])
            options = {"num_warps": first.num_warps, "num_stages": first.num_stages}
            found.append(triton.compile(parsed, GPUTarget("cuda", 90, 32), options).asm["ptx"])

        return decorate

    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    monkeypatch.setattr(triton_heuristics, "cached_autotune", compile_now)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder))
    for text in re.findall(r"async_compile.triton\('\w+', '''(.*?)''', device_str", source, re.S):
        (path := folder / f"kernel_{len(list(folder.iterdir()))}.py").write_text(text)
        runpy.run_path(str(path))  # Triton reads a kernel's source from its file
    return found


def widest_load(ptx):
    """In bytes."""
    loads = re.findall(r"ld\.global[\w.:]*?(?:\.v(\d))?\.[bfsu](\d+)\s", ptx)
    return max(int(count or 1) * int(bits) // 8 for count, bits in loads)
