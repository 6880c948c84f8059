"""`--like`: a folder that `from_pretrained` loads, from a training that had its own names."""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from safetensors.torch import load_file, save_file
from support import cli, refused, snapshot

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")


def gpt2(value=None, vocab_size=16, **more):
    config = transformers.GPT2Config(vocab_size=vocab_size, n_positions=4, n_embd=4, n_layer=1, n_head=1, **more)
    model = transformers.GPT2LMHeadModel(config)
    for number, parameter in enumerate(model.parameters() if value else ()):
        parameter.data.fill_(value + number)
    return model


def assert_loads_as(folder, expected):
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    torch.testing.assert_close(loaded.state_dict(), expected.state_dict(), rtol=0, atol=0)


def save_in_a_run(step, state):
    with tk.Run("run") as run:
        run.save(step, state)


SAVERS = {
    "run": save_in_a_run,
    "torch": lambda step, state: torch.save({"state_dict": state["model"].state_dict()}, f"run/step-{step}.ckpt"),
    "dcp": lambda step, state: dcp.save({"model": state["model"].state_dict()}, checkpoint_id=f"run/step-{step}"),
}


@pytest.mark.parametrize("saver", SAVERS)
def test_names_are_matched_through_wrappers_and_a_prefix(saver):
    gpt2().save_pretrained("base")
    Path("base/tokenizer.json").write_text("{}")
    Path("run").mkdir()
    for step in (1, 3):
        wrapped = torch.nn.ModuleDict({"net": torch.nn.ModuleDict({"_orig_mod": gpt2(step)})})
        SAVERS[saver](step, {"model": wrapped})
    cli("average", "run", "--last", 2, "--like", "base", "--dtype", "bfloat16", "-o", "model")
    assert {file.name for file in Path("model").iterdir()} == {file.name for file in Path("base").iterdir()}
    assert load_file("model/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    assert_loads_as("model", gpt2(2).bfloat16())


def test_a_base_without_the_heads_prefix_and_with_a_mask():
    gpt2().save_pretrained("base")
    weights = {name.removeprefix("transformer."): one for name, one in load_file("base/model.safetensors").items()}
    masks = {"h.0.attn.masked_bias": torch.tensor(-1e4), "h.0.attn.bias": torch.ones(1, 1, 4, 4).tril()}
    save_file(weights | masks, "base/model.safetensors")
    torch.save(gpt2(1).state_dict(), "last.pt")
    tk.convert("last.pt", "model/", like=Path("base"))
    assert load_file("model/model.safetensors").keys() == load_file("base/model.safetensors").keys()
    loaded = transformers.AutoModelForCausalLM.from_pretrained("model")
    torch.testing.assert_close(loaded.state_dict(), gpt2(1).state_dict(), rtol=0, atol=0)


def test_a_configuration_without_a_dtype_gets_one_beside_a_wider_mask():
    gpt2().config.save_pretrained("base")
    weights = {name: one for name, one in gpt2().state_dict().items() if name != "lm_head.weight"}
    save_file(weights | {"transformer.h.0.attn.bias": torch.ones(1, 1, 4, 4)}, "base/model.safetensors")
    torch.save(weights, "last.pt")
    cli("convert", "last.pt", "model/", "--like", "base", "--dtype", "bfloat16")
    assert transformers.AutoModelForCausalLM.from_pretrained("model").dtype == torch.bfloat16


def test_the_first_berts_names_for_their_norms():
    Path("base").mkdir()
    save_file({"bert.LayerNorm.gamma": torch.ones(2), "bert.fc.weight": torch.ones(2, 2)}, "base/model.safetensors")
    torch.save({"bert.LayerNorm.weight": torch.zeros(2), "bert.fc.weight": torch.ones(2, 2)}, "last.pt")
    cli("convert", "last.pt", "model/", "--like", "base")
    assert load_file("model/model.safetensors")["bert.LayerNorm.gamma"].tolist() == [0, 0]


def test_integer_weights_are_never_borrowed():
    Path("base").mkdir()
    save_file({"a.weight": torch.ones(2), "b.weight": torch.ones(2, 2).char()}, "base/model.safetensors")
    torch.save({"a.weight": torch.zeros(2)}, "last.pt")
    assert 'missing: "b.weight"' in refused("convert", "last.pt", "model/", "--like", "base")


def test_the_saves_own_configuration_is_not_replaced_in_silence():
    gpt2().config.save_pretrained("base")
    gpt2(1, resid_pdrop=0.5).save_pretrained("trained")
    assert 'what differs in trained: "config.json"' in cli("convert", "trained", "model/", "--like", "base").stderr
    Path("trained/config.json").rename("trained/adapter_config.json")
    assert "adapter" in refused("convert", "trained", "other/", "--like", "base")


def test_a_misfit_is_refused_with_the_names():
    gpt2().save_pretrained("base")
    lacking = {name: one for name, one in gpt2().state_dict().items() if "wpe" not in name}
    misfits = {
        'missing: "transformer.wpe.weight"': lacking,
        'unexpected: "lm_head.weight"': gpt2(tie_word_embeddings=False).state_dict(),
        '"transformer.wte.weight" is [17, 4] here, but [16, 4] there': gpt2(vocab_size=17).state_dict(),
    }
    for message, state in misfits.items():
        torch.save(state, "last.pt")
        assert message in refused("convert", "last.pt", "model/", "--like", "base")


def test_the_base_is_never_replaced_and_may_lack_weights():
    gpt2().save_pretrained("base")
    torch.save(gpt2(1).state_dict(), "last.pt")
    before = snapshot("base")
    assert "one of the inputs" in refused("convert", "last.pt", "base", "--like", "base", "--force")
    assert snapshot("base") == before
    Path("base/model.safetensors").unlink()
    assert "not checked" in cli("convert", "last.pt", "model", "--like", "base").stderr
    assert_loads_as("model", gpt2(1))


def test_a_configuration_under_which_the_weights_compute_something_else_is_refused():
    gpt2().save_pretrained("base")
    gpt2(1, activation_function="relu", pad_token_id=3).save_pretrained("trained")
    assert "--may-differ 'activation_function'" in refused("convert", "trained", "model/", "--like", "base")
    assert not Path("model").exists()
    cli("convert", "trained", "weights.safetensors", "--like", "base")
    cli("convert", "trained", "model/", "--like", "base", "--may-differ", "activation_function")
    tk.convert("trained", "again/", like="base", may_differ="config.json")
    assert_loads_as("model", gpt2(1))


def test_a_tokenizer_must_have_the_same_ids_in_whatever_form():
    def save(folder, vocabulary, **more):
        gpt2(1).save_pretrained(folder)
        Path(folder, "tokenizer.json").write_text(json.dumps({"model": {"vocab": vocabulary, **more}}))

    save("base", {"a": 0, "b": 1}, merges=["a b"])
    save("saved_again", {"b": 1, "a": 0}, merges=[["a", "b"]], ignore_merges=False)
    save("swapped", {"a": 1, "b": 0}, merges=["a b"])
    cli("convert", "saved_again", "model/", "--like", "base")
    assert "--may-differ 'tokenizer.json'" in refused("convert", "swapped", "other/", "--like", "base")


@pytest.mark.parametrize("start", ["net.", "model.", "student.lm."])
def test_a_configuration_alone_shows_what_a_training_has_put_before_the_names(start):
    gpt2().config.save_pretrained("base")
    weights = {start + name: one for name, one in gpt2(1).state_dict().items()}
    torch.save({"state_dict": weights}, "last.ckpt")
    cli("convert", "last.ckpt", "model/", "--like", "base")
    assert_loads_as("model", gpt2(1))
    torch.save({"state_dict": weights | {"probe.weight": torch.ones(2, 2)}}, "more.ckpt")
    assert "probe.weight" in refused("convert", "more.ckpt", "other/", "--like", "base")
    cli("convert", "more.ckpt", "other/", "--like", "base", "--drop", "probe")
    assert_loads_as("other", gpt2(1))
    cli("convert", "more.ckpt", "kept/", "--like", "base", "--may-differ", "names")


SMALL = {"vocab_size": 8, "hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("BertModel", "model."),
        ("BertModel", "encoder."),
        ("BertForSequenceClassification", ""),
        ("DebertaV2ForSequenceClassification", "model."),
        ("ModernBertForSequenceClassification", ""),
        ("MambaForCausalLM", ""),
        ("GPTNeoXForCausalLM", "gpt."),
        ("XLMRobertaForSequenceClassification", "xlm."),
        ("XLMRobertaModel", "xlm."),
    ],
)
def test_a_configuration_alone_is_enough_for_other_families(name, start):
    kind = getattr(transformers, name)
    model = kind(kind.config_class(**SMALL, pad_token_id=0))
    model.config.save_pretrained("base")
    torch.save({start + name: weight for name, weight in model.state_dict().items()}, "trained.pt")
    cli("convert", "trained.pt", "out/", "--like", "base")
    assert load_file("out/model.safetensors").keys() <= model.state_dict().keys()
    torch.testing.assert_close(kind.from_pretrained("out").state_dict(), model.state_dict(), rtol=0, atol=0)


def test_a_decoder_that_classifies_needs_its_own_padding():
    transformers.LlamaConfig(**SMALL, pad_token_id=0).save_pretrained("base")
    config = transformers.LlamaConfig(**SMALL, pad_token_id=2)
    transformers.LlamaForSequenceClassification(config).save_pretrained("classifier")
    transformers.LlamaForCausalLM(config).save_pretrained("generator")
    assert "pad_token_id" in refused("convert", "classifier", "out/", "--like", "base")
    cli("convert", "generator", "out/", "--like", "base")


def test_a_configuration_alone_shows_an_encoder_beside_a_head_of_the_trainings_own():
    model = transformers.BertModel(transformers.BertConfig(**SMALL))
    model.config.save_pretrained("base")
    torch.save(torch.nn.ModuleDict({"backbone": model, "head": torch.nn.Linear(4, 2)}).state_dict(), "trained.pt")
    assert "head.weight" in refused("convert", "trained.pt", "out/", "--like", "base")
    cli("convert", "trained.pt", "out/", "--like", "base", "--drop", "head")
    torch.testing.assert_close(transformers.BertModel.from_pretrained("out").state_dict(), model.state_dict())
