import pytest
import sentencepiece
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from gpt2_engine import Engine, text
from gpt2_engine.text import Detokenizer, encode_in_pieces
from gpt2_engine.workloads import TEXT
from models import tiny_hf

# Whole characters, their halves, spaces and newlines.
tokens = st.lists(
    st.sampled_from([47249, 222, 19526, 254, 25001, 121, 4210, 88, 318, 5633, 628, 198]), max_size=60
)


def pieces(tokenizer, ids, stop=(), prompt=(13,)):
    detokenizer = Detokenizer(tokenizer, prompt, stop)
    return [*(detokenizer.push([token]) for token in ids), detokenizer.push([], last=True)]


@pytest.mark.parametrize(
    ("ids", "stop", "expected"),
    [
        ([47249, 222], (), ["", "😀", ""]),
        ([19526, 254, 25001, 121], (), ["", "你", "", "好", ""]),
        ([47249], (), ["", "\ufffd"]),
        ([32988, 17511, 23852], ["FGHI"], ["DE", "", "", ""]),
        ([88, 628, 88], ["\n"], ["y", "", "", ""]),
        ([88, 318, 5633], ["is!"], ["y", " ", "is ?", ""]),
        ([88, 318], ["is!"], ["y", " ", "is"]),
        ([88, 318, 5633], ["?", "y is ?"], ["", "", "", ""]),
        ([88, 318, 5633], (), ["y", " is", " ?", ""]),
        ([318], (), [" is", ""]),
    ],
)
def test_pieces(gpt2, ids, stop, expected):
    assert pieces(gpt2.tokenizer, ids, stop) == expected


def test_a_character_that_the_prompt_began(gpt2):
    assert "".join(pieces(gpt2.tokenizer, [222, 88], prompt=[88, 47249])) == "😀y"


@settings(max_examples=400)
@given(tokens, st.lists(st.sampled_from(["\n", "y is", "好y", "s ?\n"]), max_size=1))
def test_pieces_add_up_to_the_whole(gpt2, ids, stop):
    whole = gpt2.tokenizer.decode(ids)
    assert "".join(pieces(gpt2.tokenizer, ids, stop)) == (whole.split(stop[0])[0] if stop else whole)


def test_a_stop_string_ends_a_stream(gpt2):
    chunks = list(gpt2.stream("Hello, my name is", stop=["writer, a", "never"]))
    assert "".join(chunk.text for chunk in chunks) == " John. I'm a "
    assert [chunk.finish_reason for chunk in chunks] == [None] * (len(chunks) - 1) + ["stop"]


@given(st.text(st.sampled_from("ab '\n\t.好。1"), min_size=300, max_size=900))
def test_long_texts_are_cut_where_it_changes_nothing(gpt2, source):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text, "PIECE", 70)
        ids = [token for _, piece in encode_in_pieces(gpt2.tokenizer, source) for token in piece.ids]
    assert ids == gpt2.tokenizer.encode(source).ids


def save_wordpiece(folder):
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        "你",
        "好",
        "the",
        "cat",
        "##s",
        "##ing",
        "sit",
        ".",
    ]
    (folder / "vocab.txt").write_text("\n".join(words), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    return len(words)


def save_sentencepiece(folder):
    with (folder / "spiece.model").open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TEXT.splitlines()), model_writer=file, vocab_size=120, minloglevel=2
        )
    (folder / "tokenizer_config.json").write_text('{"tokenizer_class": "T5Tokenizer", "extra_ids": 0}')
    return 120


def save_byte_fallback(folder):
    symbols = [*"▁thecas", "▁the", "<0xE4>", "<0xBD>", "<0xA0>"]
    tokenizer = Tokenizer(models.Unigram([(symbol, -1.0) for symbol in symbols], 0, byte_fallback=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence([decoders.Metaspace(), decoders.ByteFallback()])
    tokenizer.enable_truncation(1)
    tokenizer.save(str(folder / "tokenizer.json"))
    return 8  # the model makes no loose bytes


@pytest.mark.parametrize("save", [save_wordpiece, save_sentencepiece, save_byte_fallback])
def test_other_tokenizers(tmp_path, save):
    tiny_hf(vocab_size=save(tmp_path)).save_pretrained(tmp_path)
    engine, options = Engine.from_pretrained(tmp_path), {"temperature": 3, "seed": 0, "max_new_tokens": 60}
    out, prompt = engine.generate("the cats", **options), engine.vocabulary.ids("the cats")
    assert "the cats" + out.text == engine.tokenizer.decode(prompt + out.token_ids, skip_special_tokens=False)
    assert "".join(chunk.text for chunk in engine.stream("the cats", **options)) == out.text
