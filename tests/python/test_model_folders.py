"""Outputs that are folders: every part, every side file, and inputs that agree."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import cli, refused, snapshot, unpack_real_run

import tensorkeep as tk


def model_folder(path, value=0, **files):
    Path(path).mkdir(parents=True)
    save_file({"w": np.full(2, value, "f4")}, f"{path}/model.safetensors")
    for name, content in {"config": {}, **files}.items():
        Path(path, f"{name}.json").write_text(json.dumps(content))


@pytest.mark.parametrize("name, saves", [("sentence_transformers", "checkpoint-"), ("diffusers_pipelines", "step-")])
def test_a_folder_has_all_that_its_input_has_but_the_training_state(name, saves):
    unpack_real_run(name)
    cli("average", "run", "--last", 2, "-o", "out")
    newest = Path(tk.Run("run").latest().path)
    state_files = {"optimizer.pt", "rng_state.pth", "scheduler.pt", "trainer_state.json", "training_args.bin"}
    wanted = {str(path.relative_to(newest)) for path in newest.rglob("*")} - state_files
    assert newest.name.startswith(saves) and {str(path.relative_to("out")) for path in Path("out").rglob("*")} == wanted
    before = Path(tk.Run("run").history()[-2].path)
    for file in (name for name in wanted if name.endswith(".safetensors")):
        first, second = load_file(before / file), load_file(newest / file)
        for key, value in load_file(f"out/{file}").items():
            assert np.array_equal(value, ((first[key].astype("f8") + second[key]) / 2).astype(value.dtype))


def test_one_part_of_a_pipeline_is_a_folder_of_its_own():
    unpack_real_run("diffusers_pipelines")
    cli("convert", "run", "out/", "--part", "unet", "--dtype", "float16")
    assert sorted(os.listdir("out")) == ["config.json", "diffusion_pytorch_model.safetensors"]


def test_replacing_a_folder_removes_the_old_shards_of_each_part():
    unpack_real_run("diffusers_pipelines")
    cli("convert", "run", "fresh/")
    cli("convert", "run", "out/", "--shard-size", "1KB")
    assert "exists already" in refused("convert", "run", "out/")
    cli("convert", "run", "out/", "--force")
    assert list(snapshot("out").values()).count(False) == list(snapshot("fresh").values()).count(False)
    assert {name[4:]: data for name, data in snapshot("out").items()} == {
        name[6:]: data for name, data in snapshot("fresh").items()
    }


def test_a_part_that_fails_leaves_no_output():
    unpack_real_run("diffusers_pipelines")
    file = "run/step-16/vqvae/diffusion_pytorch_model.safetensors"
    save_file({name: value * np.nan for name, value in load_file(file).items()}, file)
    assert "NaN" in refused("average", "run", "--last", 2, "-o", "out/")


def test_an_earlier_output_inside_the_input_is_not_a_part_of_it():
    model_folder("a")
    for _ in range(2):
        cli("convert", "a", "a/half/", "--dtype", "float16", "--force")
    assert sorted(os.listdir("a/half")) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    "file, first, second, named",
    [
        ("config", {"rope": {"theta": 1e4}}, {"rope": {"theta": 5e5}}, "rope/theta"),
        ("config", {}, {"rope_scaling": {"factor": 4}}, "rope_scaling"),
        ("tokenizer", {"model": {"vocab": {"dropout": 0}}}, {"model": {"vocab": {"dropout": 1}}}, "tokenizer.json"),
        ("vocab", {"a": 0, "version": 1}, {"a": 0, "version": 2}, "vocab.json"),
        ("adapter_config", {"lora_alpha": 8}, {"lora_alpha": 16}, "lora_alpha"),
    ],
)
def test_inputs_whose_weights_mean_different_things_are_refused(file, first, second, named):
    model_folder("a", 1, **{file: first})
    model_folder("b", 3, **{file: second})
    for inputs in (["a", "b"], ["a/model.safetensors", "b/model.safetensors"]):
        assert f"--may-differ '{named}'" in refused("average", *inputs, "-o", "mean.safetensors")
    with pytest.raises(tk.MismatchError, match=f"may_differ='{named}'"):
        tk.average(["a", "b"])
    tk.average(["a", "b"], "out", may_differ=named)
    assert json.loads(Path(f"out/{file}.json").read_text()) == second and tk.load("out")["w"][0] == 2


@pytest.mark.parametrize(
    "file, first, second",
    [
        ("config", {"use_cache": True, "hidden_dropout_prob": 0, "eps": 1}, {"use_cache": False, "eps": 1.0}),
        ("config", {"transformers_version": "4.1"}, {"transformers_version": "4.9", "new_setting": 1}),
        ("tokenizer", {"truncation": None, "a": 1, "b": 2}, {"b": 2, "a": 1, "truncation": {"max_length": 9}}),
        ("adapter_config", {"target_modules": ["q", "v"]}, {"target_modules": ["v", "q"]}),
        ("generation_config", {"temperature": 1}, {"temperature": 2}),
    ],
)
def test_differences_that_do_not_matter_pass(file, first, second):
    model_folder("a", 1, **{file: first})
    model_folder("b", 3, **{file: second})
    assert tk.average(["a", "b"])["w"].numpy()[0] == 2


def test_tokenizers_in_different_forms_are_not_taken_for_the_same():
    model_folder("a", tokenizer={"model": {"vocab": {"x": 0}}})
    model_folder("b", vocab={"y": 0})
    assert "cannot be compared" in refused("average", "a", "b", "-o", "mean/")
    cli("average", "a", "b", "-o", "mean/", "--may-differ", "vocab.json")
    assert sorted(os.listdir("mean")) == ["config.json", "model.safetensors", "vocab.json"]


@pytest.mark.parametrize("setting", ["stride", "padding"])
def test_what_is_incidental_in_a_tokenizer_matters_in_a_model(setting):
    for name, value in (("a", 1), ("b", 2)):
        model_folder(name, config={setting: value})
        model_folder(name + "2", tokenizer_config={setting: value})
    assert setting in refused("average", "a", "b", "-o", "mean/")
    cli("average", "a2", "b2", "-o", "mean/")


def test_a_variant_keeps_its_name_only_while_it_has_that_dtype():
    model_folder("half")
    os.remove("half/model.safetensors")
    save_file({"w": np.ones(2, "f2")}, "half/model.fp16.safetensors")
    cli("convert", "half", "same/")
    cli("convert", "half", "wide/", "--dtype", "float32")
    assert sorted(os.listdir("same")) == ["config.json", "model.fp16.safetensors"]
    assert sorted(os.listdir("wide")) == ["config.json", "model.safetensors"]
    assert "model.fp16.safetensors" in refused("convert", "wide", "same/", "--force")


def test_an_adapter_is_not_split_as_its_loader_reads_one_file():
    unpack_real_run("huggingface_lora")
    cli("convert", "run", "out/", "--shard-size", "100")
    assert [name for name in os.listdir("out") if "safetensors" in name] == ["adapter_model.safetensors"]


def test_a_module_without_its_weights_is_missed():
    unpack_real_run("sentence_transformers")
    next(Path("run/final").glob("*_Dense/model.safetensors")).unlink()
    assert "weights are missing" in cli("verify", "run", status=1).stdout
    assert "weights are missing" in refused("convert", "run/final", "out/")


def test_diff_compares_every_part():
    for name, value in (("a", 0), ("b", 1)):
        model_folder(name)
        model_folder(f"{name}/head", value)
    assert [one["name"] for one in tk.diff("a", "b").changed] == ["head/w"]
    assert tk.diff("a", "b", part="model")


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("kind", "old"),
    [
        ("llama", {"rope_theta": 5e5, "rope_scaling": None}),
        ("llama", {"rope_theta": 1e4, "rope_scaling": {"type": "linear", "factor": 8.0}}),
        ("gpt_neox", {"rotary_emb_base": 500, "rotary_pct": 0.5}),
        ("gemma3_text", {"rope_theta": 1e6, "rope_local_base_freq": 500}),
        ("modernbert", {"global_rope_theta": 500, "local_rope_theta": 1e4}),
        ("qwen2_vl", {"rope_theta": 500, "rope_scaling": {"type": "mrope", "mrope_section": [16, 24, 24]}}),
    ],
)
def test_settings_that_have_moved_between_versions_are_compared(kind, old):
    import transformers

    model_folder("old", config={"model_type": kind, "transformers_version": "4.40.0", **old})
    for name in ("same", "other"):
        model_folder(name)
    transformers.AutoConfig.from_pretrained("old").save_pretrained("same")
    transformers.AutoConfig.for_model(kind).save_pretrained("other")
    for order in (1, -1):
        cli("average", *["old", "same"][::order], "-o", f"mean{order}/")
        assert "rope_parameters" in refused("average", *["old", "other"][::order], "-o", "wrong/")


@pytest.mark.frameworks
@pytest.mark.parametrize(
    ("kind", "old"),
    [
        ("t5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        ("mt5", {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False}),
        ("mistral", {"head_dim": None}),
        ("mamba2", {"time_step_limit": [0.0, float("inf")]}),
        ("pixtral", {"rope_theta": 1e4}),
        ("qwen2_5_vl", {"vision_config": {"model_type": "qwen2_5_vl"}}),
        ("sam", {"mask_decoder_config": {"model_type": ""}}),
    ],
)
def test_a_configuration_equals_what_a_later_version_makes_of_it(kind, old):
    import transformers

    model_folder("old", config={"model_type": kind, "transformers_version": "4.57.1", **old})
    model_folder("new")
    transformers.AutoConfig.from_pretrained("old").save_pretrained("new")
    for order in (1, -1):
        cli("average", *["old", "new"][::order], "-o", f"mean{order}/")
    if kind == "t5":
        transformers.T5Config(feed_forward_proj="gated-gelu").save_pretrained("new")
        assert "scale_decoder_outputs" in refused("average", "old", "new", "-o", "wrong/")
