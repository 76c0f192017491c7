"""vLLM, by its routes for tokens in and tokens out, as release 0.36 defines them."""

from typing import Any

from lightron_core.api.sampling import Query, SamplingOptions
from lightron_plugins.samplers.server import Json, ServerSampler


class Vllm(ServerSampler):
    """A vLLM server, started with `VLLM_SERVER_DEV_MODE=1` and `processed_logprobs`."""

    adapter_routes = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"

    def request(self, query: Query, seed: int, options: SamplingOptions) -> tuple[str, Json]:
        parameters = {
            "max_tokens": query.max_new_tokens,
            "temperature": options.temperature,
            "top_k": options.top_k or 0,
            "top_p": options.top_p or 1.0,
            "seed": seed,
            "stop_token_ids": sorted(query.stop_ids),
            "ignore_eos": True,  # its own idea of the end tokens may differ
            "logprobs": 0,  # the sampled token's alone
        }
        body = {"token_ids": query.ids, "sampling_params": parameters, "model": self.adapter}
        return "/inference/v1/generate", body

    def tokens_in(self, reply: Any) -> tuple[list[int], list[float]]:
        choice = reply["choices"][0]
        return choice["token_ids"], [each["logprob"] for each in choice["logprobs"]["content"]]

    def weight_requests(self, folder: str) -> list[tuple[str, Json]]:
        reload = {"method": "reload_weights", "kwargs": {"weights_path": folder}}
        # The prefix cache would outlive the weights that filled it.
        return [
            ("/pause", {}),
            ("/collective_rpc", reload),
            ("/reset_prefix_cache", {}),
            ("/resume", {}),
        ]
