import csv
import io
import json
import math
import os
import pty
import subprocess
import sys

import pytest

from gpt2_engine.cli import flags, main
from models import tiny_hf

COMMAND = [sys.executable, "-m", "gpt2_engine"]
HELLO = "Hello, my name is"


@pytest.fixture
def run(monkeypatch, capsys, gpt2):
    """Runs the command in this process, on the loaded gpt2."""
    monkeypatch.setattr(flags, "load_engine", lambda _: gpt2)

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["gpt2-engine", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


def records(out):
    return [json.loads(line) for line in out.splitlines()]


def test_the_first_command():
    result = subprocess.run(
        [*COMMAND, "generate", HELLO, "--max-new-tokens", "20"], capture_output=True, text=True
    )
    assert result.stdout == " John. I'm a writer, and I'm a writer. I'm a writer. I'm\n"
    assert result.stderr.startswith("20 tokens in") and result.stderr.endswith("tokens/s\n")


def test_a_closed_pipe_ends_it_quietly():
    endless = ["generate", "Hi", "--max-new-tokens", "999999", "--overflow", "shift", "--ignore-eos"]
    with subprocess.Popen([*COMMAND, *endless], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.read(1)
        process.stdout.close()
        assert process.stderr.read() == b""


def test_a_terminal_gets_colours_but_not_the_texts_own_controls():
    ours, theirs = pty.openpty()
    environment = os.environ | {"TERM": "xterm-256color", "NO_COLOR": ""}
    subprocess.run(
        [*COMMAND, "score", "a \x1b]0;b\x07 c", "--view"], stdout=theirs, stderr=theirs, env=environment
    )
    shown = os.read(ours, 1 << 16)
    assert b"48;5;" in shown and b"\\x1b" in shown and b"Scoring" in shown
    assert b"\x1b]" not in shown and b"\x07" not in shown


def test_stdin_and_json(run, gpt2):
    options = ["--top-k", 40, "--seed", 1, "-n", 2, "--max-new-tokens", 5, "--logit-bias", "13=-100"]
    code, out, _ = run(
        "generate", *options, "--json", "--logprobs", 1, stdin=b"\xef\xbb\xbfHello, my name is\r\n"
    )
    expected = gpt2.generate(
        HELLO, top_k=40, seed=1, n=2, max_new_tokens=5, logit_bias={13: -100}, logprobs=1
    )
    assert code == 0
    assert [(r["text"], r["logprobs"][0]["logprob"]) for r in records(out)] == [
        (sample.text, sample.logprobs[0].logprob) for sample in expected
    ]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", "Hello, my name is\nCafé\n"),
        ("a.TXT", "\ufeffHello, my name is\r\n\r\n  \r\nCafé"),
        ("a.txt", "Hello, my name is\rCafé\r"),
        ("a.JSONL", '\ufeff{"Prompt": "Hello, my name is"}\r\n\r\n"Caf\\u00e9"\r\n'),
        ("a.csv", '\ufeffid,Text\r\n1,"Hello, my name is"\r\n,\r\n2,Café\r\n'),
        ("a.csv", "\r\nprompt;id\r\nHello, my name is;1\r\nCafé;2\r\n"),
        ("a.tsv", "text\tid\nHello, my name is\t1\nCafé\t2\n"),
    ],
)
def test_files_as_people_save_them(run, tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode())
    _, out, _ = run("generate", "--file", tmp_path / name, "--max-new-tokens", 1, "--json")
    assert [record["prompt"] for record in records(out)] == [HELLO, "Café"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", "Hi\nCafé\n".encode("cp1252"), "line 2: not UTF-8"),
        ("a.txt", "Hi\n".encode("utf-16"), "line 1: not UTF-8"),
        ("a.jsonl", b'"Hi"\n{"text": 5}\n', "line 2: needs a string"),
        ("a.json", b'\n[\n"Hi"\n"there"]', "line 4: not a JSON array"),
        ("a.csv", b"Hi\n", "names a column"),
        ("a.csv", b"text\nHello, you\n", "line 2: more cells"),
        ("a.csv", b'text\n"Hi\nthere\n', "line 2: unexpected end"),
    ],
)
def test_unreadable_files_are_named(run, tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    code, out, err = run("generate", "--file", tmp_path / name)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["generate", "Hi", "--top-p", 0], "top_p must be above 0"),
        (["generate", "Hi", "--logit-bias", "x"], "ID=BIAS"),
        (["generate", "--file", "absent.txt"], "absent.txt"),
        (["score", "Hi", "--per", "page"], "'page'"),
    ],
)
def test_errors_are_one_line(run, arguments, message):
    code, out, err = run(*arguments)
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


def test_a_json_array(run, tmp_path):
    (tmp_path / "a.JSON").write_text(json.dumps(["Hi there", {"Prompt": "Café"}], indent=2), "utf-8-sig")
    code, out, _ = run("score", "--file", tmp_path / "a.JSON", "--json")
    assert (code, [(row["line"], row["text"]) for row in records(out)]) == (0, [(1, "Hi there"), (2, "Café")])


def test_one_result_to_a_line(run):
    _, out, _ = run("generate", "-f", "-", "--max-new-tokens", 2, "--logit-bias", "198=99", stdin=b"a\nb\n")
    assert out == "\\n\\n\n" * 2


def test_a_bad_line_is_reported_and_the_rest_are_scored(run, gpt2):
    lines = b'{"text": " John", "context": "Hello, my name is"}\n{oops\n\n"The cat sat"\n'
    code, out, err = run("score", "-f", "-", "--jsonl", "--json", stdin=lines)
    assert code == 1 and "line 2: not one JSON value" in err
    assert [(record["line"], record["logprob"]) for record in records(out)] == [
        (1, gpt2.score(" John", HELLO).total),
        (4, gpt2.score("The cat sat").total),
    ]


def test_words_add_up_their_tokens_and_stay_text_in_a_spreadsheet(run, gpt2, tmp_path):
    text = "Unbelievably,  =1+1 is\n😀"
    (tmp_path / "a.txt").write_text(text + "\n", encoding="utf-8")
    _, out, _ = run("score", "--document", tmp_path / "a.txt", "--per", "word", "--csv", "--bos")
    rows = list(csv.DictReader(io.StringIO(out)))
    assert [row["word"] for row in rows] == ["Unbelievably,", "'=1+1", "is", "😀"]
    assert sum(float(row["surprisal"]) for row in rows) == pytest.approx(
        -gpt2.score(text, bos=True).total / math.log(2)
    )
    assert run("score", text, "--view")[1] == text + "\n"


def test_info_and_bench(tmp_path):
    tiny_hf(vocab_size=256, n_positions=128).save_pretrained(tmp_path)
    info, bench = (
        json.loads(subprocess.check_output([*COMMAND, name, "-m", tmp_path, "--device", "cpu", "--json"]))
        for name in ("info", "bench")
    )
    assert (info["n_embd"], info["instruction_sets"][-1]) == (72, "generic")
    assert {"prefill_tokens_per_s", "sampled_tokens_per_s", "first_token_ms", "bandwidth_gb_per_s"} <= set(
        bench
    )
