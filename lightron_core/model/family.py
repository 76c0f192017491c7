"""What a family is: how to build a decoder from one of transformers' configs, and its names."""

from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import nn

from lightron_core.engine.component import Component
from lightron_core.engine.registry import Registry
from lightron_core.model.base import Model
from lightron_core.model.decoder import Decoder
from lightron_core.model.layers import Layer
from lightron_core.model.naming import Naming
from lightron_core.model.spec import Spec, read_spec
from lightron_core.model.tower import Processor


class Family(Component):
    """The base of every family. As it stands it builds a llama; override what differs."""

    config: Any
    """transformers' config of the model. It is set before any method but `defaults` is called."""
    processor: Processor | None = None
    """It is set before `build` if the model is to have its tower."""
    config_class: ClassVar[type | None] = None
    """For a `model_type` that transformers does not have: a subclass of its PreTrainedConfig."""
    other_types: ClassVar[Collection[str]] = ()
    """`model_type`s that are this one under another name. Only a bundled family's are looked up."""
    naming: ClassVar[Naming] = Naming()
    decoder_class: ClassVar[type[Decoder]] = Decoder
    fits_their_adapters: ClassVar[bool] = True
    """If not, a run that began with adapters on transformers' module goes on with that module."""
    test_config: ClassVar[Mapping[str, Any]] = {}
    """Keys that make a tiny model of it, over those of a tiny llama. None leaves a key out."""

    @property
    def text_config(self) -> Any:
        """The decoder's part of `config`."""
        return self.config.get_text_config()

    def defaults(self, values: Mapping[str, Any]) -> Mapping[str, Any]:
        """Values for keys that a config leaves out, where transformers' own would not fit it."""
        return {}

    def token_inputs(self) -> Mapping[str, Any]:
        """The keys of its config by which `prepare` makes further inputs of the token ids.

        An export keeps them whatever the tokenizer. A teacher and a resume must have the same.
        """
        return {}

    def spec(self) -> Spec:
        return read_spec(self.text_config)

    def layer(self, spec: Spec, number: int) -> nn.Module:
        return Layer(spec, number)

    def rotary(self, spec: Spec) -> nn.Module | None:
        """A module from (positions, dtype) to what `Decoder.phases` gives. None takes `Rotary`."""
        return None

    def final_norm(self, spec: Spec) -> nn.Module | None:
        """A module from the last layer's result to the head's input. None takes an `RmsNorm`."""
        return None

    def build(self, spec: Spec, dtype: torch.dtype) -> Decoder:
        return self.decoder_class(self.text_config, spec, dtype, self.layer, self.rotary(spec))

    def make_processor(self, folder: Path | None, options: Mapping[str, Any]) -> Processor | None:
        """For a model with a tower. `options` override the settings in the model's `folder`."""
        return None

    def shrunk_tower(self, hidden_size: int) -> tuple[Mapping[str, Any], Mapping[str, Any]]:
        """For `verify`: the keys of `model.config` and `model.processor` for a small tower."""
        return {}, {}

    def shrunk(self, layers: int) -> Mapping[str, Any]:
        """For `verify`: small values for its own sizes, in a model of `layers` layers."""
        return {}


FAMILIES = Registry("lightron.families", Family, "family")


class LastResort(Family):
    """A family that runs a module from another library whole, for any `model_type`."""

    def build_whole(self, dtype: torch.dtype, device: torch.device, trusted: bool) -> Model:
        """On the meta device. With `trusted`, the model's own code may run."""
        raise NotImplementedError

    def warnings(self) -> list[str]:
        """Of what the config asks for and training leaves out."""
        return []

    def nearest_family(self, trusted: bool) -> str:
        """For a message: which family is most like this model, and how it differs."""
        return ""

    def convert(self, stored: Any, folder: Path, trusted: bool) -> Any:
        """Weights whose files hold other names or shapes than the module has.

        The result has `shapes`, `fingerprint` and `read` as `stored` has, and the tensors that the
        module has no use for in `dropped`.
        """
        raise NotImplementedError

    @staticmethod
    def in_precision(dtype: torch.dtype, device: torch.device) -> AbstractContextManager[Any]:
        """The context within which the library's modules compute in `dtype`."""
        return nullcontext()
