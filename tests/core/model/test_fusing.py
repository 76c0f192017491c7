"""Compiled functions: few graphs, known widths, and no silent return to plain Python."""

import warnings

import pytest
import torch

from lightron_core.model import fusing


@pytest.fixture
def graphs(monkeypatch):
    """The input shapes of each graph that is made. Nothing is compiled."""
    made, compile_with = [], torch.compile

    def record(graph, _):
        values = (node.meta["example_value"] for node in graph.graph.find_nodes(op="placeholder"))
        [x] = [each for each in values if isinstance(each, torch.Tensor)]
        made.append([size if isinstance(size, int) else None for size in x.shape])
        return graph

    def traced(function, dynamic=None, **_):
        return compile_with(function, backend=record, dynamic=dynamic)

    monkeypatch.setattr(torch, "compile", traced)
    return made


def test_widths_are_known_and_tokens_are_not(graphs):
    def double(x):
        return 2 * x

    run = fusing.fused(double)
    for tokens in (37, 5, 64, 72):
        for x in (torch.ones(tokens, 72), torch.ones(tokens, 16).T, torch.ones(2, tokens, 3, 8)):
            assert torch.equal(run(x.requires_grad_(tokens > 40)), 2 * x)
    assert graphs == [[None, 72], [16, None], [None, None, 3, 8]]
    run(torch.ones(2**14, 72))  # code that was tuned on 37 tokens does not serve these
    assert graphs[3:] == [[None, 72]]


def test_ever_new_widths_end_in_code_for_any(graphs, monkeypatch):
    def triple(x):
        return 3 * x

    monkeypatch.setattr(fusing, "_MOST_WIDTHS", 2)
    run = fusing.fused(triple)
    for width in range(8, 20):
        run(torch.ones(5, width))
    assert graphs == [[None, 8], [None, 9], [None, None]]


def test_a_function_past_its_limit_of_graphs_says_so(graphs, monkeypatch):
    monkeypatch.setattr(fusing, "_MOST_GRAPHS", 10)
    run = fusing.compiled(lambda x, name: x + len(name), "adding")
    with warnings.catch_warnings(action="error", category=RuntimeWarning):
        for length in range(10):
            run(torch.ones(2), "n" * length)
        with torch.compiler.set_stance("force_eager"):
            run(torch.ones(2), "on purpose")
    with pytest.warns(RuntimeWarning, match="adding runs without torch.compile"):
        assert run(torch.ones(2), "one too many").tolist() == [13, 13]
    assert len(graphs) == 10
