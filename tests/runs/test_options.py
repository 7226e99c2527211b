"""How the commands take their options."""

import json
import re
from pathlib import Path

import pytest

from slp_lightning.cli import main
from slp_lightning.data.formats import read
from slp_lightning.runs.parser import RunParser
from tests.runs.support import QUIET, refusal, run, write_config, write_csv, write_table

COMMANDS = "inspect fit validate test predict thresholds diff audit export serve compare study longtail"


def help_of(capsys, *args):
    with pytest.raises(SystemExit) as stop:
        main(args)
    assert stop.value.code == 0
    return capsys.readouterr().out


@pytest.mark.parametrize("command", COMMANDS.split())
def test_help_is_short_and_describes_each_option(capsys, command):
    text = help_of(capsys, command, "--help")
    assert text.startswith(f"usage: slp-lightning {command} ") and len(text.splitlines()) < 100
    assert not re.search(r"None|^  --\S+( \S+)?\n(?!    )", text, re.MULTILINE)


def test_the_help_of_fit_opens_with_examples_and_options_that_work(capsys):
    text = help_of(capsys, "fit", "--help")
    examples = re.findall(r"^  slp-lightning (fit .*)", text, re.MULTILINE)
    common = re.findall(r"^  (--\S+)", text.partition("\noptions:")[0], re.MULTILINE)
    assert len(examples) == 3 and len(common) == 12 and common[0] == "--data.train"
    everything = [["--help_all"], ["--data.help", "TextFiles"], ["--model.help", "TextTask"]]
    known = "".join(help_of(capsys, "fit", *args) for args in everything).replace("init_args.", "")
    assert not [option for option in common if f"{option} " not in known]
    assert "TransformerEncoder" in help_of(capsys, *examples[1].split(), "--print_config")


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("inspect", "PATH is needed"),
        ("inspect a.csv --head_min_rows many", "--head_min_rows: Expected a int"),
        ("inspect a.csv --header maybe", "--data.header"),
        ("inspect a.csv --kind sound", "'text', 'image', 'table'"),
        ("inspect a.csv b.csv", "no option b.csv"),
        ("longtail a.csv", "--output is needed"),
        ("export --ckpt_path a --output b --ouput c", "Did you mean '--output'"),
        ("serve --ckpt_path a --port", "--port"),
        ("diff a b", "--data.test is needed"),
        ("predict --ckpt_path a", "--data.predict FILE"),
    ],
)
def test_a_mistake_is_named_in_one_line(capsys, command, expected):
    message = refusal(capsys, *command.split())
    assert expected in message and len(message.splitlines()) == 1


@pytest.mark.parametrize(
    "command",
    [
        "predict --data.predict elsewhere/new.csv --output",
        "predict --output tags.csv --data.predict",
        "export --output",
    ],
)
def test_an_empty_path_is_neither_the_default_nor_the_working_folder(capsys, trained, command):
    Path("elsewhere").mkdir()
    write_table(Path("elsewhere/new.csv"))
    name, *options = command.split()
    model, before = trained("table") / "best.ckpt", set(Path().iterdir())
    assert f"{options[-1]} is empty" in refusal(capsys, name, "--ckpt_path", model, *options, "")
    assert set(Path().iterdir()) == before


def test_commands_work_where_python_strips_docstrings(capsys, monkeypatch):
    monkeypatch.setattr("slp_lightning.cli.data.inspect.__doc__", None)
    run("inspect", write_csv("a.csv", ["text", "tags"], [["a slow page", "bug"]] * 2), "--json")
    assert json.loads(capsys.readouterr().out)["rows"] == 2


@pytest.mark.parametrize("separator", ["|", ",", ";", " ", "#", ":", "-", "~", "*", " / ", ": "])
def test_a_value_that_is_special_in_yaml_stays_text(capsys, separator):
    write_csv("a.csv", ["text", "tags"], [["a slow page", f"bug{separator}ui"], ["it crashes", "bug"]])
    run("inspect", "a.csv", "--json", "--label_separator", separator)
    assert json.loads(capsys.readouterr().out)["label_counts"] == {"bug": 2, "ui": 1}
    options = ["--data.train", "a.csv", "--data.label_separator", separator]
    stored = RunParser("fit", {"data": {"class_path": "TextFiles"}}, options).full_config()
    assert RunParser("fit", stored).make("data").label_separator == separator


def test_a_default_fit_reads_its_file_once(tmp_path, monkeypatch):
    reads, identify = [], read.identify
    monkeypatch.setattr(read, "identify", lambda path, *args: reads.append(path) or identify(path, *args))
    command = ["fit", "--data.train", write_table(tmp_path / "a.csv"), "--trainer.max_epochs", 1]
    command += ["-c", write_config(tmp_path / "quick.yaml", {**QUIET, "threshold_folds": 0})]
    run(*command, "--run_dir", "first")
    assert len(reads) == 1
    run(*command, "--run_dir", "second", "--model.init_from", "first/best.ckpt")
    assert len(reads) == 2
