"""What a command is given is used or refused, and never dropped in silence."""

import os

import pytest

from sessionstore import cli
from tests.cli.test_surface import commands
from tests.support.commands import run, start
from tests.support.state import contents, ids, save


@pytest.fixture
def chat(tiny, store):
    return "chat", "--store", store.path, "-m", tiny, "-s", "s", "--max-tokens", 1


@pytest.fixture
def refused(capsys):
    """In this process, since there are many cases and none of them gets as far as a model."""

    def one_line(*arguments, status=2):
        assert cli.run(list(map(str, arguments))) == status
        (line,) = capsys.readouterr().err.splitlines()
        return line

    return one_line


def test_a_slow_pipe_is_waited_for_with_a_note_even_if_it_does_not_block(chat, store):
    theirs, ours = os.pipe()
    os.set_blocking(theirs, False)
    with start(*chat, "Summarise this", stdin=theirs) as process, open(ours, "wb") as pipe:
        os.close(theirs)
        assert "</dev/null" in process.stderr.readline()
        pipe.write(b"\n  indented\nline\n")
        pipe.close()
        assert process.wait() == 0
    assert store.session("s").messages[0]["content"] == "  indented\nline\n\nSummarise this"


def test_all_of_stdin_can_be_asked_for(chat, store):
    run(*chat, "-", stdin="One\nTwo\n")
    run(*chat, "--stdin", "What is this?", stdin="-")
    assert contents(store, "s")[::2] == ["One\nTwo", "-\n\nWhat is this?"]


def test_no_command_takes_an_option_of_one_value_twice(refused):
    tried = []
    for context in commands():
        for option in context.command.params:
            if option.param_type_name == "option" and not (option.is_flag or option.multiple):
                words = [*context.command_path.split()[1:], f"{option.opts[0]}=1", option.opts[-1], "2"]
                assert f"{option.opts[0]} takes one value" in refused(*words)
                tried.append(" ".join([*words[:-3], option.opts[0]]))
    assert {"warm --file", "serve --context", "chat --llama-args", "users adopt --from"} <= set(tried)
    assert "one of --thinking and --no-thinking" in refused("chat", "--thinking", "--no-thinking")


def test_lists_plain_flags_and_values_that_look_like_options_may_repeat(chat, store):
    run(*chat, "--stop", "a", "--stop", "b", "--stdin", "--stdin", "--system", "--system", "--", "-m")
    assert contents(store, "s")[:2] == ["--system", "-m"]


def test_an_option_that_would_have_no_effect_is_refused(refused, store, tmp_path):
    save(store, ids(3), "s")
    export = ("export", "s", file := tmp_path / "s.json", "--store", store.path)
    assert "only for Kestrel" in refused(*export, "--block", 8, status=1)
    assert "only for Colibrì" in refused(*export, "--vocabulary", 8, status=1)
    assert cli.run(list(map(str, export))) == 0
    assert "size a model" in refused("inspect", file, "--kv-type", "int8")
    assert "go with --model" in refused("import", file, "--tolerance", 0.1)
    assert "no --session" in refused("chat", "--no-save", "-s", "s")

    serve = ("serve", "--port", 0, "-m", "m.gguf", "--backend", "llama.cpp")
    assert "--llama-server is empty" in refused(*serve, "--llama-server", "", "--slot-dir", tmp_path)
    assert "--llama-args" in refused(*serve, "--draft", "lookup")
    assert "threads" in refused(*serve, "--threads", 0, status=1)
    for option, value, flags in [("--context", 512, "-c 256"), ("--kv-type", "int8", "-np 2 -ctv f16")]:
        assert "the same thing" in refused(*serve, option, value, "--llama-args", flags)
    for flags in ("-m other.gguf", "--port 8080", "--cache-ram 100", "--context-shift", "-n 5"):
        assert flags.split()[0] in refused(*serve, "--llama-args", flags)


def test_warm_says_that_it_does_not_read_a_pipe(tmp_path):
    (tmp_path / "tools.json").write_text("[]")
    told = run("warm", "--tools", tmp_path / "tools.json", stdin="Be brief.", status=1).stderr
    assert "--file /dev/stdin" in told


def test_import_says_when_its_model_has_nothing_to_check(tiny, store, tmp_path):
    save(store, ids(3), "s")
    assert cli.run(["export", "s", str(tmp_path / "t.json"), "--store", str(store.path)]) == 0
    assert "no state to check" in run("import", tmp_path / "t.json", "--store", store.path, "-m", tiny).stderr
