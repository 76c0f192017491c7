"""What users see on a terminal."""

import sys

import datasets

from lightron_core.api import Console
from lightron_core.api.data import FormSetting, form_for
from lightron_core.errors import error_line
from lightron_plugins.sources.hugging_face import records_of

LONG = "the quick brown fox jumps over /a/path/that/is/longer/than/any/line and the lazy dog"


def test_long_lines_break_between_words_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", "24")
    Console().facts([("data", LONG)])
    assert capsys.readouterr().out == f"data  {LONG}\n"

    for name, value in {"TTY_COMPATIBLE": "1", "NO_COLOR": "1", "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    Console().say(LONG, indent=2)
    assert capsys.readouterr().out.splitlines() == [
        "the quick brown fox",
        "  jumps over",
        "  /a/path/that/is/longer/than/any/line",
        "  and the lazy dog",
    ]

    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    assert error_line(LONG).splitlines()[1:3] == ["fox jumps over", LONG.split()[6]]


def test_the_progress_bars_of_datasets_stay_hidden_and_its_setting_comes_back(tmp_path, capfd):
    (file := tmp_path / "a.jsonl").write_text('{"text": "one"}')

    def load(library):
        return library.load_dataset("json", data_files=str(file), cache_dir=tmp_path)["train"]

    [record] = records_of("a", load, form_for(FormSetting(None)))
    assert record.values == {"text": "one"} and capfd.readouterr().err == ""
    assert datasets.is_progress_bar_enabled()
