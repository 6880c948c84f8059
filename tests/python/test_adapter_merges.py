"""A base with an adapter merged into it gives the outputs of PEFT's adapted model."""

import json
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from adapted_models import adapt, assert_close, llama, load_whole, outputs, save_base, train
from safetensors.torch import load_file, save_file
from support import COMMAND, cli, flip, refused, unpack_real_run
from torch import nn

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")
ALL = {"target_modules": "all-linear"}
EMBEDDING = {"target_modules": ["q_proj", "embed_tokens"]}


def config_of(folder):
    return json.loads(Path(folder, "config.json").read_text())


def assert_merges(model, kind):
    model.save_pretrained("adapter")
    cli("merge", "base", "adapter", "-o", "model/")
    assert_close(outputs(load_whole(kind, "model")), outputs(model))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "llama",
            ALL | {"use_rslora": True, "rank_pattern": {"v_proj": 5}, "alpha_pattern": {"proj": 99, "q_proj": 1}},
        ),
        ("llama", ALL | {"use_dora": True}),
        ("llama", EMBEDDING | {"use_dora": True, "modules_to_save": ["lm_head", "norm"]}),
        ("biased", {"lora_bias": True}),
        ("biased", {"bias": "all"}),
        ("tied", {"trainable_token_indices": [9, 3]}),
        ("tied", EMBEDDING | {"ensure_weight_tying": True}),
        ("gpt2", ALL | {"use_dora": True}),
        ("narrow gpt2", ALL),
        ("neox", {"target_modules": ["dense", "lm_head"]}),
        ("llava", {"target_modules": ["q_proj", "linear_1", "lm_head"]}),
        ("vit", ALL),
        ("dinov2", ALL),
    ],
)
def test_the_outputs_are_the_adapted_models(name, settings):
    kind = save_base(name)
    assert_merges(adapt(kind.from_pretrained("base"), **settings), kind)
    assert config_of("model") == config_of("base")


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("tied", EMBEDDING),
        ("tied", {"target_modules": ["lm_head"]}),
        ("tied", {"modules_to_save": ["embed_tokens"]}),
        ("gpt2", {"target_modules": ["c_proj", "lm_head"]}),
        ("gpt2", {"target_modules": ["wte"]}),
        ("bert", {"target_modules": ["word_embeddings"]}),
        ("bart", EMBEDDING),
        ("t5", {"target_modules": ["q", "lm_head"]}),
    ],
)
def test_an_adapter_on_one_side_of_a_tie_unties_it(name, settings):
    kind = save_base(name)
    assert_merges(adapt(kind.from_pretrained("base"), **settings), kind)
    assert config_of("model")["tie_word_embeddings"] == (name == "t5")


def test_an_old_file_that_stores_its_tied_head_is_untied_too():
    model = (kind := save_base("gpt2")).from_pretrained("base")
    torch.save(model.state_dict(), "base/pytorch_model.bin")
    Path("base/model.safetensors").unlink()
    config = config_of("base")
    del config["tie_word_embeddings"]
    Path("base/config.json").write_text(json.dumps(config))
    assert_merges(adapt(model, target_modules=["wte"]), kind)
    assert config_of("model")["tie_word_embeddings"] is False


@pytest.mark.parametrize("name", ["llama", "tied", "bart"])
def test_a_vocabulary_may_grow(name):
    (model := (kind := save_base(name)).from_pretrained("base")).resize_token_embeddings(30)
    assert_merges(adapt(model, target_modules=["q_proj"]), kind)


def test_the_old_rows_of_a_grown_vocabulary_follow_the_weights():
    (model := save_base("tied").from_pretrained("base")).resize_token_embeddings(30)
    adapt(model, modules_to_save=["embed_tokens"], ensure_weight_tying=True).save_pretrained("adapter")
    name = "model.embed_tokens.weight"
    merged = tk.merge("base", "adapter", weights=[0]).load("torch")[name]
    trained = load_file("adapter/adapter_model.safetensors")[f"base_model.model.{name}"]
    assert_close(merged, torch.cat([load_file("base/model.safetensors")[name], trained[24:]]))


def test_a_grown_vocabulary_without_its_head_is_refused():
    (model := save_base().from_pretrained("base")).resize_token_embeddings(30)
    adapt(model, **EMBEDDING).save_pretrained("adapter")
    assert "lm_head.weight" in refused("merge", "base", "adapter", "-o", "model/")


@pytest.mark.parametrize("name", ["llama", "bare gpt2"])
def test_a_language_model_becomes_a_classifier(name):
    save_base(name)
    kind = hf.AutoModelForSequenceClassification
    assert_merges(adapt(kind.from_pretrained("base", num_labels=3), task_type="SEQ_CLS"), kind)
    assert config_of("model")["architectures"][0].endswith("ForSequenceClassification")


def test_a_pooler_that_nobody_has_saved_is_warned_of():
    save_base("bert")
    adapt(hf.BertForSequenceClassification.from_pretrained("base"), task_type="SEQ_CLS").save_pretrained("adapter")
    with pytest.warns(tk.TensorkeepWarning, match="pooler"):
        tk.merge("base", "adapter", "model/")


def test_a_new_module_does_not_take_the_place_of_a_namesake():
    model = save_base().from_pretrained("base")
    model.probe = nn.ModuleDict({"norm": nn.LayerNorm(16, bias=False)})
    assert_merges(adapt(model, modules_to_save=["probe.norm"]), hf.LlamaForCausalLM)
    assert "probe.norm.weight" in load_file("model/model.safetensors")


@pytest.mark.parametrize("use_dora", [False, True])
def test_convolutions_and_attention_in_a_plain_state_dict(use_dora):
    layers = {"wide": nn.Conv2d(3, 4, (3, 5)), "pixel": nn.Conv2d(4, 4, 1), "line": nn.Conv1d(2, 3, 2)}
    model = nn.ModuleDict(layers | ({} if use_dora else {"attention": nn.MultiheadAttention(8, 2)}))
    torch.save(model.state_dict(), "base.pt")
    adapted = adapt(model, target_modules=list(model), use_dora=use_dora, alpha_pattern={"attention": 32})
    adapted.save_pretrained("adapter")
    cli("merge", "base.pt", "adapter", "-o", "model.pt")
    assert_close(torch.load("model.pt"), adapted.merge_and_unload().state_dict())


def test_a_state_keeps_the_names_around_its_adapted_models():
    def tower():
        layers = nn.ModuleDict({"fc": nn.Linear(4, 4), "head": nn.Linear(4, 4)})
        return adapt(layers, seed=int(torch.randint(99, ())), target_modules=["fc"])

    model = nn.ModuleDict({"text": tower(), "image": tower(), "head": nn.Linear(4, 3), "base_layer": nn.Linear(2, 2)})
    torch.save({"state_dict": model.state_dict()}, "state.pt")
    cli("merge", "state.pt", "--lora-alpha", 6, "-o", "folded.pt")
    model.update({name: model[name].merge_and_unload() for name in ("text", "image")})
    assert_close(torch.load("folded.pt"), model.state_dict())


def test_a_real_trainers_saves():
    expected = unpack_real_run("huggingface_lora")
    best = min(expected["saves"], key=expected["scores"].get)
    cli("merge", expected["base"], "run", "--best", 1, "-o", "model/")
    assert_close(load_file("model/model.safetensors"), load_file(expected["merged"][best]))


def test_the_mean_of_doras_is_a_model():
    model, states = adapt(save_base().from_pretrained("base"), use_dora=True), []
    for step in (1, 2):
        train(model).save_pretrained(f"run/step-{step}")
        alone = peft.PeftModel.from_pretrained(hf.LlamaForCausalLM.from_pretrained("base"), f"run/step-{step}")
        states.append(alone.merge_and_unload().state_dict())
    merged = tk.merge("base", "run", last=2).load("torch")
    assert_close(merged, {name: (states[0][name] + states[1][name]) / 2 for name in merged})


@pytest.mark.parametrize(
    ("other", "cause"),
    [
        ({"hidden_size": 24}, "but the adapter is for"),
        ({"num_hidden_layers": 1}, "it lacks"),
        ({"num_hidden_layers": 3}, "which the adapter targets but lacks"),
    ],
)
def test_the_wrong_base_is_refused(other, cause):
    adapt(llama()).save_pretrained("adapter")
    llama(**other).save_pretrained("base")
    assert cause in refused("merge", "base", "adapter", "-o", "model/")
    assert "give the base first" in refused("merge", "adapter", "base", "-o", "model/")


def test_what_we_cannot_merge_is_refused_by_name():
    kind = save_base()
    peft.get_peft_model(kind.from_pretrained("base"), peft.IA3Config()).save_pretrained("a")
    adapt(kind.from_pretrained("base"), init_lora_weights="pissa").save_pretrained("b")
    torch.save(adapt(kind.from_pretrained("base"), trainable_token_indices=[1]).state_dict(), "c.pt")
    assert "IA3" in refused("merge", "base", "a", "-o", "model/")
    assert "pissa" in refused("merge", "base", "b", "-o", "model/")
    assert "which tokens" in refused("merge", "base", "c.pt", "--lora-alpha", 6, "-o", "model/")


def test_a_quantised_base_must_be_dequantised():
    codes = torch.randn(4, 4).to(torch.float8_e4m3fn)
    save_file({"fc.weight": codes, "fc.weight_scale": torch.tensor(0.5)}, "base.safetensors")
    (model := adapt(nn.ModuleDict({"fc": nn.Linear(4, 4)}), target_modules=["fc"])).save_pretrained("adapter")
    assert "--dequantize" in refused("merge", "base.safetensors", "adapter", "-o", "model.safetensors")
    merged = tk.merge("base.safetensors", "adapter", dequantize=True).load("torch")
    assert_close(merged, {"fc.weight": codes.float() / 2 + model.fc.get_delta_weight("default")})


def test_a_damaged_factor_leaves_no_output():
    adapt(save_base().from_pretrained("base")).save_pretrained("adapter", safe_serialization=False)
    factor = next(iter(torch.load("adapter/adapter_model.bin").values())).numpy().tobytes()
    flip("adapter/adapter_model.bin", Path("adapter/adapter_model.bin").read_bytes().index(factor))
    assert "checksum" in refused("merge", "base", "adapter", "-o", "model.safetensors")


def test_the_tokenizer_is_the_adapters_and_nothing_stale_stays_beside_the_model():
    adapt(save_base().from_pretrained("base")).save_pretrained("adapter")
    Path("base/vocab.json").write_text('{"a": 0}')
    cli("merge", "base", "adapter", "-o", "plain/")
    Path("adapter/vocab.json").write_text('{"a": 0, "<new>": 1}')
    Path("adapter/chat_template.jinja").write_text("{{ x }}")
    cli("merge", "base", "adapter", "-o", "model/")
    assert "<new>" in Path("model/vocab.json").read_text() and Path("model/chat_template.jinja").exists()
    assert "chat_template.jinja" in refused("convert", "plain", "model/", "--force")
    assert "adapter_config.json" in refused("merge", "base", "adapter", "-o", "adapter/")


def test_a_second_adapter_in_the_folder_is_a_part():
    model = adapt(save_base().from_pretrained("base"))
    model.add_adapter("ref", peft.LoraConfig(init_lora_weights=False))
    assert_merges(model.eval(), hf.LlamaForCausalLM)
    cli("merge", "base", "adapter", "--part", "ref", "-o", "other/")
    model.set_adapter("ref")
    assert_close(outputs(load_whole(hf.LlamaForCausalLM, "other")), outputs(model))


def test_what_diffusers_peft_and_mergekit_have_made(shared):
    command = [sys.executable, shared / "check_runs.py", "--command", COMMAND, "adapter-", "merge-", "sweep-"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
