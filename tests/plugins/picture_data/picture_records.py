"""Records with pictures, and the rows that they become."""

import io
import tarfile

from lightron_core.attachments import attached_to
from lightron_core.data.corpus import Corpus
from lightron_core.loading.source import resolve_model

ANSWER = {"role": "assistant", "content": "A cod."}
TEXT = {"type": "text", "text": "What?"}


def rows_of(config, count=1):
    corpus = Corpus(config, resolve_model(config.model))
    rows = map(corpus.training_row, range(count))
    return [
        (
            r["input_ids"].tolist(),
            r["targets"].tolist(),
            {n: a.digest for n, a in attached_to(r).items()},
        )
        for r in rows
    ]


def asking(*parts, **columns):
    content = parts[0] if isinstance(parts[0], str) else list(parts)
    return {"messages": [{"role": "user", "content": content}, ANSWER], **columns}


def usual():
    return asking({"type": "image"}, {"type": "image"}, TEXT, images=["a.png", "b.jpg"])


def write_tar(path, files):
    with tarfile.open(path, "w:gz" if path.suffix == ".gz" else "w") as archive:
        for name, content in files.items():
            (member := tarfile.TarInfo(name)).size = len(content)
            archive.addfile(member, io.BytesIO(content))
    return str(path)
