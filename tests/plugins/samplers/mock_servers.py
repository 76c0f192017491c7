"""Stand-ins for vLLM and SGLang, with the routes and fields of their source.

They sample with transformers, from whatever weights or adapters they were last sent.
"""

import copy
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import peft
import torch
import transformers

LOCK = threading.Lock()  # transformers cannot load two models at once


class Refusal(Exception):
    pass


class Mock:
    def __init__(self, folder):
        self.model, self.adapters, self.routes = self.read(folder), {}, []
        self.before_request = lambda route: None

    @staticmethod
    def read(folder):
        model, report = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float64, output_loading_info=True
        )
        assert not any(report.values()), report
        return model

    def load_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters:
            raise Refusal(f"{lora_name} has already been loaded")
        self.adapters[lora_name] = peft.PeftModel.from_pretrained(
            copy.deepcopy(self.model), lora_path
        )

    def unload_adapter(self, lora_name):
        del self.adapters[lora_name]

    @torch.no_grad()
    def sample(self, model, ids, most, temperature, seed, stop_ids):
        generator, drawn = torch.Generator().manual_seed(seed), []
        for _ in range(most):
            logits = model(torch.tensor([ids + [token for token, _ in drawn]])).logits[0, -1]
            logprobs = (logits / temperature).log_softmax(0)
            token = int(logprobs.exp().multinomial(1, generator=generator))
            drawn.append((token, float(logprobs[token])))
            if token in stop_ids:
                break
        return drawn


class Vllm(Mock):
    is_paused, cached = False, None

    def handle(self, route, body):
        if route == "/inference/v1/generate":
            return self.generate(**body)
        if route in ("/pause", "/resume"):
            self.is_paused = route == "/pause"
        elif route == "/collective_rpc" and body["method"] == "reload_weights":
            self.model = self.read(body["kwargs"]["weights_path"])
        elif route == "/reset_prefix_cache":
            self.cached = None
        else:
            adapters = {"load": self.load_adapter, "unload": self.unload_adapter}
            adapters[route.removeprefix("/v1/").removesuffix("_lora_adapter")](**body)
        return {}

    def generate(self, token_ids, sampling_params, model=None):
        if self.is_paused:
            raise Refusal("paused")
        self.cached = self.cached or self.model  # a prefix cache outlives its weights
        how = [sampling_params[k] for k in ("max_tokens", "temperature", "seed", "stop_token_ids")]
        drawn = self.sample(self.adapters[model] if model else self.cached, token_ids, *how)
        content = [{"token": f"token_id:{token}", "logprob": logprob} for token, logprob in drawn]
        logprobs = None if sampling_params.get("logprobs") is None else {"content": content}
        return {"choices": [{"token_ids": [token for token, _ in drawn], "logprobs": logprobs}]}


class Sglang(Mock):
    def handle(self, route, body):
        if route == "/generate":
            return self.generate(**body)
        if route == "/update_weights_from_disk":
            self.model = self.read(body["model_path"])
        else:
            adapters = {"/load": self.load_adapter, "/unload": self.unload_adapter}
            adapters[route.removesuffix("_lora_adapter")](**body)
        return {"success": True}

    def generate(self, input_ids, sampling_params, return_logprob=False, lora_path=None):
        keys = "max_new_tokens", "temperature", "sampling_seed", "stop_token_ids"
        model = self.adapters[lora_path] if lora_path else self.model
        drawn = self.sample(model, input_ids, *(sampling_params[key] for key in keys))
        entries = [[logprob, token, None] for token, logprob in drawn]
        return {"meta_info": {"output_token_logprobs": entries} if return_logprob else {}}


@contextmanager
def serving(kind, folder):
    """Gives the mock, with its `url` on loopback."""
    with LOCK:
        mock = {"vllm": Vllm, "sglang": Sglang}[kind](folder)

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            try:
                mock.before_request(self.path)
                with LOCK:
                    mock.routes.append(self.path)
                    status, reply = 200, mock.handle(self.path, body)
            except ConnectionError:  # it has died
                return
            except Exception as error:
                status, reply = 400, {"error": repr(error)}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

        def log_message(self, *_):
            pass

    class Server(ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        mock.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield mock
        finally:
            server.shutdown()
