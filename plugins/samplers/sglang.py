"""SGLang, by its native routes, as release 1.0 defines them."""

from typing import Any

from lightron_core.api.sampling import Query, SamplingOptions
from lightron_plugins.samplers.server import Json, ServerSampler


class Sglang(ServerSampler):
    """An SGLang server."""

    adapter_routes = "/load_lora_adapter", "/unload_lora_adapter"

    def request(self, query: Query, seed: int, options: SamplingOptions) -> tuple[str, Json]:
        parameters = {
            "max_new_tokens": query.max_new_tokens,
            "temperature": options.temperature,
            "top_k": options.top_k or -1,
            "top_p": options.top_p or 1.0,
            "sampling_seed": seed % (1 << 31),
            "stop_token_ids": sorted(query.stop_ids),
        }
        body = {"input_ids": query.ids, "sampling_params": parameters, "return_logprob": True}
        return "/generate", body | {"lora_path": self.adapter}

    def tokens_in(self, reply: Any) -> tuple[list[int], list[float]]:
        entries = reply["meta_info"]["output_token_logprobs"]  # each (log-probability, id, text)
        return [entry[1] for entry in entries], [entry[0] for entry in entries]

    def weight_requests(self, folder: str) -> list[tuple[str, Json]]:
        return [("/update_weights_from_disk", {"model_path": folder, "flush_cache": True})]
