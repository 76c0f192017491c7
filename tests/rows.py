"""Small corpora for the tests of data."""

from lightron_core import parse_config
from lightron_core.data.corpus import Corpus
from lightron_core.loading.source import resolve_model


def corpus_of(
    *, seq_length=400, seed=0, tokenizer=None, evaluation=None, progress=lambda *_: None, **dataset
):
    config = parse_config(
        {
            "model": {"config": {"model_type": "llama"}, "tokenizer": tokenizer},
            "dataset": {"packing": "none", "shuffle": False, **dataset},
            "training": {"seq_length": seq_length, "seed": seed},
            "eval": evaluation,
        }
    )
    return Corpus(config, resolve_model(config.model), progress)


def epoch(corpus, number=0):
    count = sum(map(len, corpus.training))
    rows = map(corpus.training_row, range(number * count, (number + 1) * count))
    return [{name: values.tolist() for name, values in row.items()} for row in rows]


def texts_in(corpus):
    return [bytes(row["input_ids"][:-1]).decode() for row in epoch(corpus)]
