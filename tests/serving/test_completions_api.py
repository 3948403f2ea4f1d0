"""The HTTP API gives the engine's answers, in OpenAI's shapes."""

import pytest
from fastapi import FastAPI
from live_server import events, in_process
from tokenizers import Tokenizer, decoders, models

from gpt2_engine import Engine
from gpt2_engine.server import Access, create_app
from gpt2_engine.server.protocol import CompletionBody
from gpt2_engine.server.spelling import Spelling

END = 50256


def choices(response):
    assert response.status_code == 200, response.text
    return response.json()["choices"]


@pytest.mark.parametrize(
    ("prompt", "meant"),
    [
        ("Hello", ["Hello"]),
        (["Hello", "", "é 你"], ["Hello", "", "é 你"]),
        ([17250, END], [[17250, END]]),
        ([[1, 2], [3]], [[1, 2], [3]]),
        (None, [""]),
        ([], []),
    ],
)
def test_prompts_and_defaults(server, small, prompt, meant):
    reply = server.complete(prompt=prompt, seed=3, n=2, do_sample=True).json()
    expected = [
        one for two in small.generate(meant, max_new_tokens=16, temperature=1, seed=3, n=2) for one in two
    ]
    assert reply["choices"] == [
        {"index": index, "text": one.text, "logprobs": None, "finish_reason": one.finish_reason}
        for index, one in enumerate(expected)
    ]
    given = sum(len(small.vocabulary.ids(item)) or 1 for item in meant)
    made = sum(len(one.token_ids) for one in expected)
    assert reply["usage"] == {"prompt_tokens": given, "completion_tokens": made, "total_tokens": given + made}
    assert (reply["object"], reply["model"]) == ("text_completion", "org/small")


def test_null_means_absent(server):
    nulls = dict.fromkeys(CompletionBody.model_fields)
    assert choices(server.complete(**nulls | {"seed": 1})) == choices(server.complete(seed=1))


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 0},
        {"top_k": 2},
        {"top_p": 0.1},
        {"min_p": 0.5},
        {"presence_penalty": 2},
        {"frequency_penalty": 2},
        {"repetition_penalty": 3},
        {"no_repeat_ngram_size": 1},
        {"stop": [" the", "b", "c", "d", "e"]},
        {"stop_token_ids": [262]},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_reach_the_engine(server, small, option):
    common = {"temperature": 1, "seed": 0, "logit_bias": {262: 11.0}}
    (choice,) = choices(server.complete(prompt="Hi", max_tokens=40, **common | option))
    assert choice["text"] == small.generate("Hi", max_new_tokens=40, **common | option).text
    assert choice["text"] != small.generate("Hi", max_new_tokens=40, **common).text


def test_end_token_options(server):
    def made(**options):
        return server.complete(logit_bias={END: 100}, **options).json()["usage"]["completion_tokens"]

    assert (made(), made(min_tokens=3), made(ignore_eos=True)) == (1, 4, 16)


@pytest.mark.parametrize("max_tokens", [0, 1])
@pytest.mark.parametrize("length", [1, 9, 1024])
def test_echo_scores_the_prompt_even_if_the_end_token_follows(server, small, prose, length, max_tokens):
    ids = prose[:length]
    body = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "logit_bias": {END: 100}}
    (choice,) = choices(server.complete(prompt=[ids], **body))
    table = choice["logprobs"]
    assert {len(column) for column in table.values()} == {length + max_tokens}
    assert table["token_logprobs"][:length] == small.score(ids).logprobs
    assert table["top_logprobs"][0] is None
    assert choice["text"] == small.tokenizer.decode(ids)


def test_a_greedy_token_equals_the_best_alternative_exactly(server, small):
    ids = [5, *small.generate([5], max_new_tokens=8).token_ids, 7]
    table = choices(server.complete(prompt=ids, echo=True, logprobs=1, temperature=0.5))[0]["logprobs"]
    pairs = zip(table["token_logprobs"][1:10], table["top_logprobs"][1:10], strict=True)
    assert [logprob == max(top.values()) for logprob, top in pairs] == [True] * 8 + [False]


def test_offsets_and_tokens_that_are_not_text(server):
    body = {"prompt": "a😀 b", "max_tokens": 2, "logprobs": 0, "logit_bias": {262: 100}}
    table = choices(server.complete(**body, echo=True))[0]["logprobs"]
    assert table["tokens"] == ["a", "bytes:\\xf0\\x9f\\x98", "bytes:\\x80", " b", " the", " the"]
    assert table["text_offset"] == [0, 1, 1, 2, 4, 8]
    assert choices(server.complete(**body))[0]["logprobs"]["text_offset"] == [4, 8]


def test_every_token_has_its_own_name(small):
    names = Spelling(small.tokenizer, 50304).names
    assert len(set(names)) == 50304
    for token, name in enumerate(names[:50257]):
        text = small.tokenizer.decode([token], skip_special_tokens=False)
        assert name == text or (name.startswith("bytes:") and "\ufffd" in text)
    pieces = Tokenizer(models.WordLevel({"a": 0, "▁a": 1, " a": 2}, "a"))
    pieces.decoder = decoders.Metaspace()
    assert Spelling(pieces, 4).names == ["a", " a", "token_id:2", "token_id:3"]


def test_best_of_keeps_the_likeliest(server, small):
    samples = small.generate(["a", "b"], max_new_tokens=16, temperature=1, seed=0, n=6, logprobs=0)
    ranked = [sorted(six, key=lambda one: -sum(entry.logprob for entry in one.logprobs)) for six in samples]
    best = choices(server.complete(prompt=["a", "b"], seed=0, n=2, best_of=6))
    assert [choice["text"] for choice in best] == [one.text for six in ranked for one in six[:2]]
    assert [(choice["index"], choice["logprobs"]) for choice in best] == [(at, None) for at in range(4)]


@pytest.mark.parametrize(
    "extra",
    [{}, {"stop": "e"}, {"echo": True, "logprobs": 3}, {"echo": True, "logprobs": 1, "max_tokens": 0}],
)
def test_a_stream_adds_up_to_the_whole_reply(server, extra):
    body = {"prompt": ["Hi there", "你"], "n": 2, "seed": 1, "max_tokens": 300, **extra}
    whole = server.complete(**body).json()
    response = server.complete(**body, stream=True, stream_options={"include_usage": True})
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, last = events(response.text)
    assert (last["choices"], last["usage"]) == ([], whole["usage"])
    for choice in whole["choices"]:
        parts = [part for frame in frames for part in frame["choices"] if part["index"] == choice["index"]]
        assert "".join(part["text"] for part in parts) == choice["text"]
        assert [part["finish_reason"] for part in parts] == [None] * len(parts[1:]) + [
            choice["finish_reason"]
        ]
        for name, column in (choice["logprobs"] or {}).items():
            assert [entry for part in parts for entry in part["logprobs"][name]] == column


@pytest.mark.parametrize(("interval", "count"), [(0, 20), (1e12, 2)])
def test_the_interval_holds_back_all_but_the_first_and_last_token(small_folder, interval, count):
    with (
        Engine.from_pretrained(small_folder, device="cpu", threads=1, speculate=False) as engine,
        in_process(create_app(engine, stream_interval=interval)) as server,
    ):
        assert len(events(server.complete(max_tokens=20, ignore_eos=True, stream=True).text)) == count


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("body", "param", "cause"),
    [
        ({"prompt": [50257]}, "prompt", "50257"),
        ({"prompt": [[1, 2.5]]}, "prompt", "2.5"),
        ({"prompt": {"a": 1}}, "prompt", "a string or"),
        ({"prompt": "\ud800"}, None, "JSON"),
        ({"prompt": [1] * 1024, "max_tokens": 2}, "prompt", "max_length=1024"),
        ({"prompt": "a" * 200_000}, "prompt", "200000 characters"),
        ({"max_tokens": -1}, "max_tokens", "0"),
        ({"max_tokens": True}, "max_tokens", "integer"),
        ({"temperature": -1}, "temperature", "-1"),
        ({"top_p": 0}, "top_p", "above 0"),
        ({"seed": 2**64}, "seed", str(2**64)),
        ({"stop": [""]}, "stop", "matches at once"),
        ({"stop": 3}, "stop", "strings"),
        ({"logit_bias": {"the": 1}}, "logit_bias", "'the'"),
        ({"logit_bias": {"-1": 1}}, "logit_bias", "-1"),
        ({"logit_bias": {"1": "x"}}, "logit_bias", "'x'"),
        ({"logit_bias": [1]}, "logit_bias", "must map"),
        ({"suffix": "x"}, "suffix", "middle"),
        ({"n": 3, "best_of": 2}, "best_of", "at least n"),
        ({"n": 129}, "n", "max_n"),
        ({"prompt": ["a"] * 2049, "n": 2}, "prompt", "max_prompts"),
        ({"stop": ["a"] * 257}, "stop", "max_stops"),
        ({"stop": "a" * 1025}, "stop", "max_stop_length"),
        ({"logit_bias": dict.fromkeys(range(2049), 1)}, "logit_bias", "max_logit_bias"),
        ({"logprobs": 101}, "logprobs", "max_logprobs"),
        ({"prompt": ["a"] * 2000, "max_tokens": 1000}, "prompt", "max_request_tokens"),
        ({"n": 100, "max_tokens": 1000, "logprobs": 100}, "logprobs", "max_reply_logprobs"),
    ],
)
def test_bad_input_is_a_400_that_names_the_cause(server, body, param, cause, stream):
    response = server.complete(**body, stream=stream)
    error = response.json()["error"]
    assert (response.status_code, error["type"], error["param"]) == (400, "invalid_request_error", param)
    assert cause in error["message"]


@pytest.mark.parametrize(
    "data", [b"", b"{", b"[]", b"null", b"\xff", b"[" * 10_000, b'{"temperature": NaN}', b'{"top_p": 1e999}']
)
def test_a_malformed_body_is_a_400(server, data):
    response = server.post("/v1/completions", data=data)
    assert (response.status_code, list(response.json()["error"])) == (
        400,
        ["message", "type", "param", "code"],
    )


def test_a_failure_of_the_engine_is_reported_and_passes(server, small, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(small.client.backend, "step", lambda spans: 1 / 0)
        assert server.complete().status_code == 500
        (frame,) = events(server.complete(stream=True).text)
        assert frame["error"]["type"] == "server_error"
    assert server.complete().status_code == 200


def test_tokenize_and_detokenize(server, small):
    text = " y is ? 😀<|endoftext|>" * 500
    ids = small.tokenizer.encode(text).ids
    reply = server.post("/tokenize", json={"prompt": text}).json()
    assert reply == {"tokens": ids, "count": len(ids), "max_model_len": 1024}
    assert server.post("/detokenize", json={"tokens": ids}).json() == {"prompt": text}
    assert server.post("/detokenize", json={"tokens": [-1]}).json()["error"]["param"] == "tokens"


def test_models_and_unknown_routes(server):
    (card,) = server.get("/v1/models").json()["data"]
    assert server.get("/v1/models/org/small").json() == card
    assert server.get("/v1/models/other").json()["error"]["code"] == "model_not_found"
    assert "/v1/completions" in server.post("/v1/chat/completions").json()["error"]["message"]
    assert server.get("/v1/completions").headers["allow"] == "POST"


def test_metrics_and_health(small_folder):
    with (
        Engine.from_pretrained(small_folder, device="cpu") as engine,
        in_process(create_app(engine)) as server,
    ):
        server.complete(prompt=[1, 2, 3], max_tokens=5, ignore_eos=True, stream=True)
        server.get("/secret")
        assert (server.metric("prompt_tokens_total"), server.metric("completion_tokens_total")) == (3, 5)
        assert server.metric("first_token_seconds_count") == 1
        assert server.metric("requests_total", route="/v1/completions", status="200") == 1
        assert server.metric("requests_total", route="other", status="404") == 1
        assert server.get("/health").status_code == 200
        engine.close()
        assert server.get("/health").status_code == 503


def test_mounted_in_another_service(small):
    service = FastAPI()
    service.mount("/gpt2", create_app(small, access=Access("key")))

    @service.middleware("http")
    async def pass_on(request, call_next):
        return await call_next(request)

    @service.get("/motto")
    async def motto():
        return (await small.agenerate("Hi", max_new_tokens=16)).text

    with in_process(service) as server:
        assert [server.get(path).status_code for path in ("/gpt2/health", "/gpt2/v1/models")] == [200, 401]
        body, key = {"prompt": "Hi", "temperature": 0, "stream": True}, {"authorization": "Bearer key"}
        frames = events(server.post("/gpt2/v1/completions", json=body, headers=key).text)
        assert "".join(frame["choices"][0]["text"] for frame in frames) == server.get("/motto").json()


def test_a_model_needs_a_tokenizer(tiny):
    with pytest.raises(ValueError, match="no tokenizer for the server"):
        create_app(tiny)
