"""How a model's files held it, so that an export has the same tensors."""

import json
from dataclasses import astuple, dataclass, field
from typing import Any

from lightron_core.cache import local_copy
from lightron_core.checkpoint.folder import Checkpoint
from lightron_core.checkpoint.tensor_files import SafetensorsWeights, TypedTensor
from lightron_core.model.naming import Link

CARRIED = "carried.safetensors"


@dataclass
class Origin:
    links: list[Link]
    carried: dict[str, TypedTensor] = field(default_factory=dict)
    """What training does not use, such as a vision tower."""
    is_converted: bool = False
    """transformers rearranged the files as it loaded them, and must undo that."""
    in_fp32: list[str] = field(default_factory=list)
    """The keys that its files had in fp32, although the others had fewer bits."""
    changes: list[str] = field(default_factory=list)
    """Why the run's first weights are not what transformers would load from `model.name`."""

    def for_manifest(self) -> dict[str, Any]:
        links = [json.dumps(astuple(link)) for link in self.links]  # one line each
        others = {"in_fp32": self.in_fp32, "base_changes": self.changes}
        return {"links": links, "is_converted": self.is_converted, **others}

    @staticmethod
    def of(checkpoint: Checkpoint) -> "Origin | None":
        """None if the checkpoint does not say."""
        manifest = checkpoint.manifest
        if manifest["links"] is None:
            return None
        links = [Link(*json.loads(link)) for link in manifest["links"]]
        files = []
        if CARRIED in manifest["files"]:
            files.append(local_copy(checkpoint.path, [CARRIED]) / CARRIED)
        stored = SafetensorsWeights(files)
        carried = {key: stored.tensor(key) for key in stored.shapes}
        others = (list(manifest[key] or ()) for key in ("in_fp32", "base_changes"))
        return Origin(links, carried, manifest["is_converted"], *others)
