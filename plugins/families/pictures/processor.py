"""A model's own image processor, and what it will make of a picture, known from the size alone."""

import json
import random
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from importlib.util import find_spec
from io import BytesIO
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from lightron_core.api import LightronError, error_at, first_line, suggest
from lightron_core.api.data import Attachment, Processor
from lightron_core.api.tools import as_json
from lightron_plugins.families.pictures.pixels import checked_size, decoded, digest_of, pillow

_OWN_FILE, JOINT_FILE = "preprocessor_config.json", "processor_config.json"


class Grid(NamedTuple):
    """A picture as the tower sees it."""

    placeholders: int
    patches: int
    rows: int = 0
    columns: int = 0
    """Of its placeholders or of its tiles, where its tokens or positions depend on them."""


def grid_of(picture: Attachment) -> Grid:
    return Grid(*picture.details["grid"])


class ImageProcessor(Processor):
    default_class: ClassVar[str] = ""
    """transformers' image processor, for a model that has no settings of its own."""

    def __init__(self, config: Any, folder: Path | None, options: Mapping[str, Any]) -> None:
        self.config, self.folder, self.options = config, folder, options
        self.placeholder_id = config.image_token_id
        names = _OWN_FILE, JOINT_FILE
        self._has_settings = folder is not None and any((folder / n).exists() for n in names)
        self.is_ready = self._has_settings and find_spec("PIL") is not None

    def grid(self, width: int, height: int) -> Grid:
        raise NotImplementedError

    def marker(self, tokenizer: Any) -> tuple[str, str, str]:
        return "", tokenizer.convert_ids_to_tokens(self.placeholder_id), ""

    def fixed_options(self) -> dict[str, Any]:
        """Those that the model's whole processor passes to each call of its image processor."""
        return {}

    def required_settings(self) -> dict[str, Any]:
        """Those that follow from the tower's weights."""
        return {}

    @cached_property
    def theirs(self) -> Any:
        pillow()
        if self.folder and not (self._has_settings or self.options):
            raise LightronError(
                f"model.name: it has no {_OWN_FILE}, which says how it reads pictures. Add that "
                "file, or give its keys in model.processor."
            )
        try:
            found = self._load(self._completed_options())
            found([[pillow().new("RGB", (672, 672))]], **self.fixed_options())
        except Exception as error:  # transformers validates with errors of many kinds
            raise LightronError(f"model.processor: {first_line(error)}") from None
        known = found.valid_kwargs.__annotations__
        for key in (key for key in self.options if key not in known):
            raise LightronError(f"model.processor.{key}: it has no such key. {suggest(key, known)}")
        settings = json.loads(found.to_json_string())
        for key, wanted in self.required_settings().items():
            if settings[key] != wanted:
                cause = f"found {settings[key]}, but the model's tower takes {wanted}"
                raise LightronError(f"model.processor.{key}: {cause}.")
        return found

    def _load(self, options: Mapping[str, Any]) -> Any:
        import transformers

        if self._has_settings:
            return transformers.AutoImageProcessor.from_pretrained(self.folder, **options)
        return getattr(transformers, self.default_class)(**options)

    def _completed_options(self) -> dict[str, Any]:
        """A `size` that has only some of the model's own keys keeps the others."""
        if not isinstance(given := self.options.get("size"), dict):
            return dict(self.options)
        own = self._load({}).to_dict().get("size") or {}
        return {**self.options, "size": own | given if set(given) < set(own) else given}

    def key(self) -> Any:
        settings = json.loads(self.theirs.to_json_string())
        settings.pop("processor_class", None)
        return [type(self).__name__, self.placeholder_id, settings, self.grid(64, 64)]

    def describe(self, content: bytes, place: str) -> Attachment:
        width, height = checked_size(content)
        try:
            grid = self.grid(width, height)
        except ValueError as error:
            cause = first_line(error)
            raise LightronError(
                f"of {width} by {height} does not suit the model: {cause}"
            ) from None
        details = {"size": [width, height], "grid": list(grid), "placeholders": grid.placeholders}
        digest = digest_of(content)
        return Attachment(place, digest, grid.placeholders, grid.patches, details, content=content)

    def inputs_for(self, *pictures: Attachment) -> dict[str, Tensor]:
        """What the tower takes."""
        images = [[decoded(picture)] for picture in pictures]
        try:
            made = self.theirs(images, return_tensors="pt", **self.fixed_options())
        except ValueError as error:
            cause = f"the model's processor fails on its picture: {first_line(error)}"
            raise error_at(pictures[0].place, cause) from None
        return {
            name: values.bool() if name.endswith("_mask") else values
            for name, values in made.items()
            if isinstance(values, Tensor) and not name.startswith("num_")
        }

    def made_up(self, rng: random.Random) -> Attachment:
        if self.samples:
            like_the_data = rng.choice(self.samples)
            return replace(like_the_data, length=grid_of(like_the_data).placeholders)
        size, file = (rng.randint(5, 14), rng.randint(5, 14)), BytesIO()
        pillow().frombytes("RGB", size, rng.randbytes(3 * size[0] * size[1])).save(file, "PNG")
        return self.describe(file.getvalue(), "a made-up row")

    def edit_files(self, files: dict[str, bytes]) -> None:
        if self._has_settings and not self.options:
            return
        settings = json.loads(self.theirs.to_json_string())
        joint = json.loads(files.get(JOINT_FILE, "{}"))
        if "image_processor" in joint:
            files[JOINT_FILE] = as_json(joint | {"image_processor": settings})
        if _OWN_FILE in files or "image_processor" not in joint:
            files[_OWN_FILE] = as_json(json.loads(files.get(_OWN_FILE, "{}")) | settings)
