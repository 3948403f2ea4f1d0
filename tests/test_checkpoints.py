import json
import os
import pickle
import subprocess
import sys

import pytest
import torch
from peft import LoraConfig, get_peft_model
from safetensors.torch import save_file

from gpt2_engine import CheckpointError, Engine
from gpt2_engine.reference import GPT2, GPT2Config
from models import hf_logits, random_ids, tiny_hf

IDS = random_ids(20)


def state_of(model):
    return {name: tensor.clone() for name, tensor in model.state_dict().items()}


def save(folder, model, state=None, **config):
    save_file(state or state_of(model), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(model.config.to_dict() | config))
    return folder


def assert_loads(location, expected, **settings):
    torch.testing.assert_close(
        Engine.from_pretrained(location, **settings).logits(IDS), expected, atol=2e-4, rtol=0
    )


def reference(**changes):
    torch.manual_seed(0)
    model = GPT2(
        GPT2Config(
            **{"vocab_size": 131, "n_positions": 32, "n_embd": 48, "n_layer": 2, "n_head": 4} | changes
        )
    )
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) / 5
    return model.eval()


@pytest.mark.parametrize(
    "prefix", ["", "transformer.", "_orig_mod.transformer.", "module._orig_mod.transformer."]
)
def test_prefixes_and_stale_masks(tmp_path, hf_tiny, prefix):
    state = state_of(hf_tiny.transformer)
    state |= {
        "h.0.attn.bias": torch.ones(1, 1, 9, 9, dtype=torch.bool),
        "h.1.attn.masked_bias": torch.tensor(-1e4),
    }
    save(tmp_path, hf_tiny, {prefix + name: tensor for name, tensor in state.items()})
    assert_loads(tmp_path, hf_logits(hf_tiny, IDS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("shards", [1, 3])
@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_files_shards_and_number_formats(tmp_path, name, shards, dtype):
    model = tiny_hf().to(dtype)
    model.config.save_pretrained(tmp_path)
    state = state_of(model)
    files = {key: name if shards == 1 else f"{at % shards}-{name}" for at, key in enumerate(state)}
    for file in set(files.values()):
        part = {key: tensor for key, tensor in state.items() if files[key] == file}
        if name.endswith(".bin"):
            torch.save(part, tmp_path / file, _use_new_zipfile_serialization=shards > 1)
        else:
            save_file(part, tmp_path / file)
    if shards > 1:
        (tmp_path / f"{name}.index.json").write_text(json.dumps({"weight_map": files}))
    assert_loads(tmp_path, hf_logits(model.float(), IDS))
    if shards > 1:
        (tmp_path / f"1-{name}").unlink()
        with pytest.raises(CheckpointError, match=f"1-{name}, which is missing; download"):
            Engine.from_pretrained(tmp_path)


@pytest.mark.parametrize("head", ["absent", "equal", "different", "alone"])
def test_output_heads(tmp_path, head):
    model = tiny_hf(tie_word_embeddings=head != "different")
    state = state_of(model)
    state.pop({"absent": "lm_head.weight", "alone": "transformer.wte.weight"}.get(head), None)
    assert_loads(save(tmp_path, model, state, tie_word_embeddings=True), hf_logits(model, IDS))


def test_a_padded_table_and_special_ids_outside_it(tmp_path):
    save(tmp_path, tiny_hf(vocab_size=50304, n_layer=1), bos_token_id=60000, eos_token_id=60000)
    engine = Engine.from_pretrained(tmp_path, tokenizer="gpt2")
    assert engine.generate("Hi", max_new_tokens=2, logit_bias={50300: 100}).token_ids == [50300] * 2
    with pytest.raises(ValueError, match="start token has the id 60000"):
        engine.generate("")


def test_text_needs_a_tokenizer_that_fits(tiny, hf_tiny):
    with pytest.raises(ValueError, match="tokenizer='gpt2'"):
        tiny.generate("Hi")
    with pytest.raises(ValueError, match="id 17250"):
        Engine.from_module(hf_tiny, tokenizer="gpt2").generate("Hi")


def test_the_reference_as_a_module_and_as_a_file(tmp_path):
    model = reference()
    expected = model(torch.tensor([IDS]))[0][0].detach()
    torch.testing.assert_close(Engine.from_module(model).logits(IDS), expected, atol=2e-4, rtol=0)
    torch.save(model.state_dict(), tmp_path / "model.pt")
    assert_loads(tmp_path / "model.pt", expected, n_head=4)
    with pytest.raises(CheckpointError, match="pass n_head"):
        Engine.from_pretrained(tmp_path / "model.pt")


@pytest.mark.parametrize("bias", [True, False])
def test_nanogpt(tmp_path, bias):
    model = tiny_hf(activation_function="gelu", vocab_size=192)
    state = {}
    for name, tensor in model.state_dict().items():
        if bias or not name.endswith(".bias"):
            state[f"_orig_mod.{name}"] = tensor.t().contiguous() if ".h." in name else tensor
        else:
            tensor.zero_()
    arguments = {"n_layer": 3, "n_head": 3, "n_embd": 72, "block_size": 96, "bias": bias, "vocab_size": 192}
    extras = {
        "optimizer": torch.optim.AdamW(model.parameters()).state_dict(),
        "best_val_loss": torch.tensor(3.0),
    }
    torch.save({"model": state, "model_args": arguments, **extras}, tmp_path / "ckpt.pt")
    assert_loads(tmp_path / "ckpt.pt", hf_logits(model, IDS))


def test_lora_must_be_merged(tmp_path):
    config = LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True, init_lora_weights=False)
    model = get_peft_model(tiny_hf(), config).eval()
    model.save_pretrained(tmp_path)
    for load in (lambda: Engine.from_module(model), lambda: Engine.from_pretrained(tmp_path)):
        with pytest.raises(CheckpointError, match="merge_and_unload"):
            load()
    expected = hf_logits(model, IDS)
    torch.testing.assert_close(
        Engine.from_module(model.merge_and_unload()).logits(IDS), expected, atol=2e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("transformer.h.1.attn.c_attn.bias"), r"no tensor h\.1\.attn\.c_attn\.bias"),
        (lambda state: state.update({"score.weight": torch.ones(2, 72)}), r"score\.weight"),
        (
            lambda state: state["transformer.h.2.mlp.c_fc.weight"][5].fill_(torch.nan),
            r"c_fc\.weight holds NaN",
        ),
        (lambda state: state["transformer.ln_f.bias"].fill_(torch.inf), r"ln_f\.bias holds NaN or infinity"),
        (lambda state: state.update({"transformer.wpe.weight": torch.ones(96, 72).char()}), "is I8"),
    ],
)
def test_wrong_tensors(tmp_path, hf_tiny, change, message):
    state = state_of(hf_tiny)
    change(state)
    with pytest.raises(CheckpointError, match=rf"model\.safetensors.*{message}.*; "):
        Engine.from_pretrained(save(tmp_path, hf_tiny, state))


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"model_type": "llama"}, r"config\.json: model_type is 'llama'"),
        ({"activation_function": "mish"}, "'mish'"),
        ({"n_head": 5}, "n_head is 5"),
        ({"n_head": 0}, "n_head is 0"),
        ({"n_embd": "72"}, "n_embd is '72'"),
        ({"n_layer": 10**12}, r"no tensor h\.3"),
        ({"n_layer": 2}, r"h\.2"),
        ({"vocab_size": 10**10}, "10000000000"),
        ({"n_positions": 10**10}, "10000000000"),
    ],
)
def test_wrong_configs(tmp_path, hf_tiny, config, message):
    with pytest.raises(CheckpointError, match=message):
        Engine.from_pretrained(save(tmp_path, hf_tiny, **config))


@pytest.mark.parametrize("name", ["model.safetensors", "config.json", "tokenizer.json", "pytorch_model.bin"])
@pytest.mark.parametrize("share", [0, 0.001, 0.9])
def test_files_that_were_cut_off(tmp_path, hf_tiny, gpt2, name, share):
    save(tmp_path, hf_tiny)
    if name == "tokenizer.json":
        gpt2.tokenizer.save(str(tmp_path / name))
    if name.endswith(".bin"):
        (tmp_path / "model.safetensors").unlink()
        torch.save(hf_tiny.state_dict(), tmp_path / name)
    os.truncate(tmp_path / name, int((tmp_path / name).stat().st_size * share))
    with pytest.raises(CheckpointError, match=f"{name.partition('.')[0]}.*download or save it again"):
        Engine.from_pretrained(tmp_path)


def test_pickled_code_does_not_run(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    torch.save({"wte.weight": MakesFolder()}, tmp_path / "model.pt")
    with pytest.raises(CheckpointError, match="run code"):
        Engine.from_pretrained(tmp_path / "model.pt", n_head=1)
    assert not (tmp_path / "ran").exists()


def test_an_index_stays_in_its_folder(tmp_path):
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../other.safetensors"}}')
    with pytest.raises(CheckpointError, match="its own folder"):
        Engine.from_pretrained(tmp_path)


def test_paths_without_a_model(tmp_path):
    with pytest.raises(CheckpointError, match="no file or folder"):
        Engine.from_pretrained(tmp_path / "absent")
    with pytest.raises(CheckpointError, match=r"none of model\.safetensors"):
        Engine.from_pretrained(tmp_path)


def test_weights_that_cannot_fit_are_refused(monkeypatch, hf_tiny):
    monkeypatch.setattr("gpt2_engine.backends.packing.usable_memory", lambda: 100_000)
    with pytest.raises(MemoryError, match="smaller model"):
        Engine.from_module(hf_tiny, device="cpu")


def test_a_cached_model_loads_offline_and_without_torch(gpt2):
    script = (
        "import sys; from gpt2_engine import Engine;"
        "engine = Engine.from_pretrained('gpt2', device='cpu');"
        "print(engine.generate('Hello, my name is', max_new_tokens=1).text,"
        "{'torch', 'transformers', 'triton'} & set(sys.modules))"
    )
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert output == b" John set()\n"


def test_an_engine_keeps_the_weights_that_it_was_given():
    model = reference()
    engine = Engine.from_module(model)
    expected = engine.logits(IDS)
    assert torch.equal(pickle.loads(pickle.dumps(engine)).logits(IDS), expected)
    for parameter in model.parameters():
        parameter.data += 1
    assert torch.equal(engine.logits(IDS), expected)
    with pytest.raises(ValueError, match="has changed"):
        pickle.dumps(engine)
