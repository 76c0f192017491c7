"""Small corpora for the tests of data."""

from functools import partial
from itertools import accumulate, pairwise

from lightron_core import parse_config
from lightron_core.data.corpus import Corpus
from lightron_core.loading.source import resolve_model


def corpus_of(
    *,
    seq_length=400,
    seed=0,
    tokenizer=None,
    evaluation=None,
    phases=(),
    rows=64,
    is_wide=False,
    progress=lambda *_: None,
    **dataset,
):
    vocab = {"vocab_size": 32_000} if is_wide else {}
    config = parse_config(
        {
            "model": {"config": {"model_type": "llama", **vocab}, "tokenizer": tokenizer},
            "dataset": {"packing": "none", "shuffle": False, **dataset},
            "training": {"seq_length": seq_length, "seed": seed, "global_batch_size": rows},
            "phases": phases,
            "eval": evaluation,
        }
    )
    return Corpus(config, resolve_model(config.model), progress)


wide_corpus = partial(corpus_of, is_wide=True)  # for token ids above those of bytes


def epoch(corpus, number=0):
    count = sum(map(len, corpus.training))
    rows = map(corpus.training_row, range(number * count, (number + 1) * count))
    return [{name: values.tolist() for name, values in row.items()} for row in rows]


def texts_in(corpus):
    return [bytes(row["input_ids"][:-1]).decode() for row in epoch(corpus)]


def first_rows(corpus, count):
    rows = map(corpus.training_row, range(count))
    return [{name: values.tolist() for name, values in row.items()} for row in rows]


def targets_in(rows):
    return [target for row in rows for target in row["targets"] if target >= 0]


def numbered_documents(lengths, first=0):
    """Records in which no id comes twice."""
    borders = accumulate(lengths, initial=first)
    return [{"input_ids": list(range(start, stop))} for start, stop in pairwise(borders)]
