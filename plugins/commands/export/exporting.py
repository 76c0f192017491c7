"""From a run's newest checkpoint to a folder that is whole or not there."""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from lightron_core.api import LightronError, is_url, suggest
from lightron_core.api.family import at_least_fp32
from lightron_core.api.parallel import Export, LazyTensor
from lightron_core.api.tools import (
    Checkpoint,
    CheckpointWeights,
    Origin,
    PluginChoice,
    Stack,
    TypedTensor,
    as_json,
    reading_checkpoint,
)
from lightron_plugins.commands.export.adapters import (
    bitsandbytes_settings,
    check_that_peft_has_all,
    unlike_its_base,
)
from lightron_plugins.commands.export.averaging import averaged, reading_earlier
from lightron_plugins.commands.export.pushing import check_repository, model_card, push
from lightron_plugins.commands.export.transformers_files import write_folder

DTYPES = ("float32", "bfloat16", "float16", "float64")
_DTYPES_OF = {"transformers": DTYPES, "gguf": ("f16", "bf16", "q8_0", "f32")}
_UNFINISHED = ".unfinished"
_BASE = "base"
_OWN_BASE = "warning: the adapter needs a base of its own, since {}. It is in {}."


def export_run(
    run: Path,
    target: Path,
    dtype: str | None = "float32",
    adapter_only: bool = False,
    trusted: Sequence[str] = (),
    format: str = "transformers",
    repository: str | None = None,
    is_public: bool = False,
    average: int = 1,
) -> list[str]:
    """Export the newest checkpoint of `run`, and return what the user should be told.

    Of the plugins that the checkpoint names as `file.py:Class`, those in `trusted` may run.
    """
    dtype = _checked_dtype(format, dtype)
    if repository:
        check_repository(repository)
    elif is_public:
        raise LightronError("--public: it is for an upload. Add `--push OWNER/NAME`.")
    if average < 1:
        raise LightronError(f"--average: found {average}, but it should be 1 or more.")
    if average > 1 and adapter_only:
        raise LightronError("--average: a mean of adapters is no adapter. Export the merged model.")
    if is_url(target):
        raise LightronError(f"{target}: an export is written to a local folder.")
    if target.exists() and not (target.is_dir() and _is_empty(target)):
        raise LightronError(f"{target} exists already. Remove it, or name a new or empty folder.")
    with reading_checkpoint(run) as checkpoint:
        if not checkpoint:
            raise LightronError(
                f"{run} is no run folder with checkpoints. Give a config's output_dir."
            )
        write = _as_gguf if format == "gguf" else _as_transformers
        with reading_earlier(checkpoint, average) as earlier, _filling(target) as folder:
            steps = ", ".join(str(each.manifest["step"]) for each in (*earlier[::-1], checkpoint))
            notes = [f"Exported {'the mean of steps' if earlier else 'step'} {steps} to {target}."]
            edit = partial(_edit, checkpoint, earlier, trusted)
            notes += write(checkpoint, edit, adapter_only, dtype, folder, target)
            if repository:
                library = "peft" if adapter_only and format != "gguf" else format
                card = model_card(checkpoint.manifest, library, adapter_only)
                (folder / "README.md").write_bytes(card.encode())
    if repository:
        notes[0] += f" It is uploaded to {push(target, repository, is_public)}."
    return notes


def _checked_dtype(format: str, dtype: str | None) -> str:
    if format not in _DTYPES_OF:
        raise LightronError(f"--format: found {format!r}. {suggest(format, _DTYPES_OF)}")
    known = _DTYPES_OF[format]
    name = dtype or known[0]
    name = name.lower().replace("float", "f") if format == "gguf" else name
    if name not in known:
        raise LightronError(f"--dtype: found {dtype!r}. {suggest(name, known)}")
    return name


def _as_transformers(
    checkpoint: Checkpoint,
    edit: Callable[[Export], None],
    adapter_only: bool,
    dtype: str,
    folder: Path,
    target: Path,
) -> list[str]:
    """It writes into `folder`, which will become `target`."""
    export, notes = _gather(checkpoint, adapter_only), []
    reasons = unlike_its_base(checkpoint) if adapter_only else []
    settings = bitsandbytes_settings(checkpoint) if adapter_only else None
    if adapter_only and checkpoint.manifest["is_base_rounded"] and not settings:
        reasons.append("bitsandbytes cannot quantise it as the run did")
    if reasons:
        export.base_model = str((target / _BASE).resolve())
        notes.append(_OWN_BASE.format(" and ".join(reasons), target / _BASE))
    elif settings:
        export.files["quantization_config.json"] = as_json(settings)
        notes.append(
            f"warning: the adapter was trained on a four-bit base. Load {export.base_model} with "
            "the BitsAndBytesConfig in quantization_config.json to have the same."
        )
    if adapter_only:
        check_that_peft_has_all(checkpoint)
    edit(export)
    if adapter_only and export.weights_name == "model":
        raise _without_adapters(checkpoint)
    if reasons:
        write_folder(checkpoint, _without_additions(checkpoint), folder / _BASE, dtype)
    return notes + write_folder(checkpoint, export, folder, dtype)


def _as_gguf(
    checkpoint: Checkpoint,
    edit: Callable[[Export], None],
    adapter_only: bool,
    dtype: str,
    folder: Path,
    target: Path,
) -> list[str]:
    from lightron_plugins.commands.export.gguf.writing import BASE, GgufFiles

    export, manifest = _gather(checkpoint, adapter_only=False), checkpoint.manifest
    if not adapter_only:
        edit(export)
    elif "lora" not in manifest["identity"]["plugins"]:
        raise _without_adapters(checkpoint)
    files = GgufFiles(checkpoint, export, dtype)
    notes = [f"warning: {each}" for each in files.warnings]
    if not adapter_only:
        files.write_model(export.tensors, folder)
        return notes
    rounded = ["the run has quantised it"] if manifest["is_base_rounded"] else []
    files.write_adapter(export.tensors, [*export.moved, *export.trained], folder)
    if reasons := [*unlike_its_base(checkpoint), *rounded]:
        files.write_base(_without_additions(checkpoint).tensors, folder)
        return [*notes, _OWN_BASE.format(" and ".join(reasons), target / BASE)]
    return [*notes, f"warning: the Modelfile expects a GGUF of {export.base_model} as {BASE}."]


def _edit(
    checkpoint: Checkpoint, earlier: Sequence[Checkpoint], trusted: Sequence[str], export: Export
) -> None:
    """The mean comes last, since merging adapters is not linear in them."""
    parts = [export, *(_gather(each, adapter_only=False) for each in earlier)]
    for each in parts:
        for plugin in Stack(plugins_of(checkpoint, trusted)).plugins:
            plugin.edit_export(each)
    if earlier:
        export.tensors = averaged([each.tensors for each in parts])


def _without_adapters(checkpoint: Checkpoint) -> LightronError:
    return LightronError(f"--adapter: {checkpoint.path} was not trained with adapters.")


def _is_empty(folder: Path) -> bool:
    return all(entry.name in ("lost+found", _UNFINISHED) for entry in folder.iterdir())


def _gather(checkpoint: Checkpoint, adapter_only: bool) -> Export:
    stored, manifest = CheckpointWeights(checkpoint, checked=True), checkpoint.manifest

    def widened(tensor: TypedTensor) -> LazyTensor:
        if not tensor.dtype.is_floating_point:
            return tensor
        return LazyTensor(tensor.shape, lambda: tensor.load().to(at_least_fp32(tensor.dtype)))

    tensors = {name: widened(stored.tensor(name)) for name in sorted(stored.shapes)}
    if not tensors:
        raise LightronError(f"the checkpoint {checkpoint.path} has no weights.")
    names = [name for name in manifest["files"] if name.startswith("model/")]
    files = {name.removeprefix("model/"): (checkpoint.path / name).read_bytes() for name in names}
    export = Export(tensors, files, adapter_only, manifest["config"]["model"]["name"])
    export.renamed, export.trained = manifest["renamed"], manifest["trained"]
    export.carried = list(origin.carried) if (origin := Origin.of(checkpoint)) else []
    if manifest["config"]["model"].get("router_bias_rate"):
        biases = (name for name in tensors if name.endswith(".score_bias"))
        export.moved = [name for name in biases if name not in manifest["added"]]
    return export


def _without_additions(checkpoint: Checkpoint) -> Export:
    export = _gather(checkpoint, adapter_only=False)
    for name in checkpoint.manifest["added"]:
        export.tensors.pop(name, None)
    return export


def plugins_of(checkpoint: Checkpoint, trusted: Sequence[str]) -> list[PluginChoice]:
    """A checkpoint may be a stranger's, so it cannot name code to run without the user's leave."""
    manifest, choices = checkpoint.manifest, []
    for name, options in manifest["identity"]["plugins"].items():
        if ":" not in name or name in trusted:
            choices.append(PluginChoice.model_validate({name: options}))
        elif name in manifest["export_editors"]:
            raise LightronError(
                f"{checkpoint.path} was trained with the plugin {name}, whose code may have to "
                f"edit the export. To let it run, add `--trust {name}`."
            )
    return choices


@contextmanager
def _filling(target: Path) -> Iterator[Path]:
    """A folder to write in, whose files reach `target` only once all of them are whole."""
    target, existed = target.resolve(), target.exists()
    # A folder that exists may be a mount point, which cannot be replaced or written beside.
    folder = target / _UNFINISHED if existed else target.with_name(f".{target.name}{_UNFINISHED}")
    try:
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir(parents=True)
        yield folder
        if existed:  # the config comes last, since readers take it for a sign of the rest
            for file in sorted(folder.iterdir(), key=lambda f: f.name.endswith("config.json")):
                file.rename(target / file.name)
        else:
            folder.rename(target)
    except OSError as error:
        raise LightronError(f"{target} cannot be written: {error.strerror}.") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)
