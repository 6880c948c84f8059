"""An average of LoRAs has the mean of their updates. PEFT writes the inputs, and loads the result."""

import json
from pathlib import Path

import lightning
import numpy as np
import peft
import pytest
import torch
from adapted_models import (
    adapt,
    assert_close,
    load_whole,
    mean_of_updates,
    outputs,
    save_base,
    train,
    truncated,
    updates,
)
from safetensors.numpy import load_file, save_file
from support import cli, cli_json, refused
from transformers import LlamaForCausalLM

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def with_base(in_temporary_folder):
    save_base()


def base():
    return LlamaForCausalLM.from_pretrained("base")


def loaded(folder):
    return peft.PeftModel.from_pretrained(base(), folder)


def save_adapters(*settings):
    models = [adapt(base(), seed, **one) for seed, one in enumerate(settings)]
    for number, model in enumerate(models):
        model.save_pretrained(f"a{number}")
    return [updates(model) for model in models]


def test_ranks_alphas_and_layers_may_differ():
    patterns = {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {r"^model\.layers\.0\.self_attn\.q_proj": 1.5}}
    each = save_adapters(
        {"target_modules": "all-linear", "use_rslora": True, **patterns},
        {"r": 4, "init_lora_weights": "orthogonal"},
        {"target_modules": ["q_proj", "up_proj"], "layers_to_transform": [1], "r": 3},
    )
    assert "exact, at ranks 2 to 9" in cli("average", "a0", "a1", "a2", "--weights", "3,-1,2", "-o", "mean/").stderr
    assert_close(updates(loaded("mean")), mean_of_updates(each, [3, -1, 2]))


@pytest.mark.parametrize("rank", [1, 2, 3, 6, 7])
def test_a_rank_gives_the_nearest_update_and_says_how_near(rank):
    mean = mean_of_updates(save_adapters({}, {"lora_alpha": 2}, {}))
    said = cli_json("average", "a0", "a1", "a2", "--rank", rank, "-o", "small/")
    nearest = {name: truncated(update, rank) for name, update in mean.items()}
    assert_close(updates(loaded("small")), nearest)
    lost = sum((mean[name] - nearest[name]).square().sum() for name in mean)
    assert said["rank"] == rank
    whole = sum(one.square().sum() for one in mean.values())
    assert said["error"] == pytest.approx((lost / whole).sqrt().item(), abs=1e-5)


def test_the_svd_holds_for_repeated_opposite_and_zero_factors():
    random = np.random.default_rng(0)
    for trial in range(20):
        rank, rows, columns = random.integers(1, 30), *random.integers(1, 70, 2)
        down, up = random.normal(size=(rank, columns)), random.normal(size=(rows, rank))
        choices = [(down, up), (-down, -up), (-down, up), (down, 0 * up), (random.normal(size=down.shape), up)]
        chosen = [choices[index] for index in random.integers(0, len(choices), 3)]
        for number, (a, b) in enumerate(chosen):
            save_file({"unet.fc.lora_A.weight": a, "unet.fc.lora_B.weight": b}, f"{number}.safetensors")
        wanted = int(random.integers(1, 2 * rank + 1))
        got = tk.load(tk.average([f"{n}.safetensors" for n in range(3)], f"m{trial}.safetensors", rank=wanted))
        nearest = truncated(torch.tensor(sum(b @ a for a, b in chosen) / 3), wanted)
        np.testing.assert_allclose(got["unet.fc.lora_B.weight"] @ got["unet.fc.lora_A.weight"], nearest, atol=1e-9)


def test_heads_biases_and_embeddings_come_along():
    save_base("biased")
    settings = {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["lm_head"], "bias": "lora_only"}
    save_adapters(settings, settings)
    cli("average", "a0", "a1", "-o", "mean/")
    first, second = (loaded(name).merge_and_unload().state_dict() for name in ("a0", "a1"))
    mean = {name: (first[name] + second[name]) / 2 for name in first}
    assert_close(loaded("mean").merge_and_unload().state_dict(), mean)


def test_one_down_factor_for_all_keeps_the_rank():
    model, each = adapt(base()), []
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_B" in name)
    for folder in "ab":
        train(model).save_pretrained(folder)
        each.append(updates(model))
    assert tk.average(["a", "b"], "mean/").rank == 2
    assert_close(updates(loaded("mean")), mean_of_updates(each))


def test_a_file_or_a_lazy_average_keeps_its_new_configuration():
    mean = mean_of_updates(save_adapters({}, {"r": 3}))
    assert "adapter_config.json has changed" in cli("average", "a0", "a1", "-o", "mean.safetensors").stderr
    tk.save(tk.average(["a0", "a1"]), "lazy/")
    assert_close(updates(loaded("lazy")), mean)
    cli("merge", "base", "mean.safetensors", "-o", "model/")
    assert_close(outputs(load_whole(LlamaForCausalLM, "model")), outputs(loaded("lazy")))


@pytest.mark.parametrize(
    ("config", "name"),
    [
        (lambda: peft.LoraConfig(use_dora=True), "DoRA"),
        (lambda: peft.LoraConfig(init_lora_weights="pissa", r=2), "pissa"),
        (lambda: peft.LoHaConfig(target_modules=["q_proj"]), "LOHA"),
        (lambda: peft.LoraConfig(target_parameters=["q_proj.weight"], target_modules=[]), "target_parameters"),
    ],
)
def test_what_has_no_mean_is_refused_by_name(config, name):
    model = peft.get_peft_model(base(), config())
    with tk.Run("run") as run:
        for step in (1, 2):
            train(model).save_pretrained(f"a{step}")
            run.save(step, {"model": model})
    assert name in refused("average", "a1", "a2", "-o", "mean/")
    if name != "pissa":
        assert name in refused("average", "run", "--last", 2, "-o", "mean.pt")
    cli("average", "a2", "-o", "one/")
    cli("average", "a1", "a2", "--elementwise", "-o", "mean/")
    first, second, mean = (load_file(f"{folder}/adapter_model.safetensors") for folder in ("a1", "a2", "mean"))
    assert_close(mean, {key: (first[key] + second[key]) / 2 for key in first})


def test_an_adapter_that_is_linear_is_averaged_as_it_is():
    for folder in "ab":
        train(peft.get_peft_model(base(), peft.IA3Config())).save_pretrained(folder)
    assert tk.average(["a", "b"], "mean/").rank is None
    assert "--rank is for LoRA" in refused("average", "a", "b", "--rank", 2, "-o", "small/")


def test_a_configuration_of_another_rank_is_refused():
    save_adapters({}, {"r": 3})
    Path("a1/adapter_config.json").write_bytes(Path("a0/adapter_config.json").read_bytes())
    assert "has rank 3, but its configuration says 2" in refused("average", "a0", "a1", "-o", "mean/")


def save_live_run(model, folder="run"):
    each = []
    with tk.Run(folder, metric="loss") as run:
        for step in range(3):
            run.save(step, {"model": train(model)}, {"loss": 1.0 + step})
            each.append(updates(model))
    return each


def test_a_live_models_run_gives_an_adapter_a_model_and_its_own_rank():
    model = adapt(base(), rank_pattern={"v_proj": 3}, modules_to_save=["lm_head"])
    mean = mean_of_updates(save_live_run(model))
    cli("average", "run", "--best", 3, "-o", "adapter/")
    assert_close(updates(loaded("adapter")), mean)
    assert not any("base_layer" in name for name in load_file("adapter/adapter_model.safetensors"))
    cli("merge", "base", "run", "--best", 3, "-o", "model/")
    assert_close(outputs(load_whole(LlamaForCausalLM, "model")), outputs(loaded("adapter")))
    cli("merge", "run", "--best", 3, "-o", "folded.pt")
    assert_close(torch.load("folded.pt"), load_whole(LlamaForCausalLM, "model").state_dict())
    with pytest.warns(tk.TensorkeepWarning, match="off the mean update"):
        tk.Run("run").restore({"model": model}, best=3)
    assert_close(updates(model), {name: truncated(one, 3 if "v_proj" in name else 2) for name, one in mean.items()})


def test_a_live_models_frozen_weights_give_way_to_the_base_that_is_named():
    model = adapt(base())
    model.base_model.model.model.norm.weight.requires_grad_()
    save_live_run(model)
    train(base()).save_pretrained("other")
    cli("merge", "other", "run", "-o", "model/")
    other, merged = (load_file(f"{folder}/model.safetensors") for folder in ("other", "model"))
    other["model.norm.weight"] = model.base_model.model.model.norm.weight.detach().numpy()
    for name, update in updates(model).items():
        other[name.removeprefix("base_model.model.") + ".weight"] += update.float().numpy()
    assert_close(merged, other)


def test_a_live_models_adapter_keeps_a_vocabulary_that_has_grown():
    (grown := base()).resize_token_embeddings(30)
    save_live_run(model := adapt(grown))
    cli("average", "run", "--last", 1, "-o", "adapter/")
    cli("merge", "base", "adapter", "-o", "model/")
    assert_close(outputs(load_whole(LlamaForCausalLM, "model")), outputs(model))


def test_live_models_that_trained_other_tokens_have_no_mean():
    for folder, tokens in {"one": [1, 2], "two": [3, 4]}.items():
        save_live_run(adapt(base(), trainable_token_indices=tokens), folder)
    assert "trainable_token_indices" in refused("average", "one", "two", "--best-of-each", 1, "-o", "mean/")


def test_lightning_records_its_adapter_also_beside_a_users_own_peft_config():
    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.peft_config = adapt(base()), peft.PromptTuningConfig()

        def training_step(self, batch):
            return self.net(input_ids=batch, labels=batch).loss

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    trainer = lightning.Trainer(max_epochs=1, logger=False, callbacks=[tk.lightning.Checkpoint("run")])
    trainer.fit(module := Module(), torch.utils.data.DataLoader(torch.ones(1, 4, dtype=torch.long)))
    cli("average", "run", "--last", 1, "-o", "adapter/")
    assert_close(updates(loaded("adapter")), updates(module.net))


def test_a_state_that_does_not_record_its_alpha_is_merged_with_the_trainings():
    model, each = adapt(base()), []
    for name in ("a.pt", "b.pt"):
        torch.save(train(model).state_dict(), name)
        each.append(updates(model))
    assert "multiply alpha" in cli("average", "a.pt", "b.pt", "-o", "mean.pt").stderr
    wider = adapt(base(), r=4, lora_alpha=12)
    wider.load_state_dict(torch.load("mean.pt"))
    assert_close(updates(wider), mean_of_updates(each))
    assert "--lora-alpha" in refused("merge", "base", "mean.pt", "-o", "model/")
    cli("merge", "base", "mean.pt", "--lora-alpha", 6, "-o", "model/")
    assert_close(outputs(load_whole(LlamaForCausalLM, "model")), outputs(wider))


SPELLINGS = {
    "diffusers": ("unet.mid.to_q.lora.down.weight", "unet.mid.to_q.lora.up.weight"),
    "kohya": ("lora_unet_mid_to_q.lora_down.weight", "lora_unet_mid_to_q.lora_up.weight"),
}


def save_pipeline_lora(name, spelling, rank, alpha=None):
    random = np.random.default_rng(rank)
    down, up = random.normal(size=(rank, 5)).astype("f2"), random.normal(size=(4, rank)).astype("f2")
    tensors, metadata = dict(zip(SPELLINGS[spelling], (down, up), strict=True)), None
    if alpha and spelling == "kohya":
        tensors["lora_unet_mid_to_q.alpha"] = np.array(alpha, "f2")
    elif alpha:
        metadata = {"lora_adapter_metadata": json.dumps({"unet.r": rank, "unet.lora_alpha": alpha})}
    save_file(tensors, f"{name}.safetensors", metadata)
    return (alpha or rank) / rank * up.astype("f8") @ down.astype("f8")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_a_pipelines_loras_keep_their_scales(spelling):
    mean = (save_pipeline_lora("a", spelling, 2) + save_pipeline_lora("b", spelling, 3, alpha=7)) / 2
    save_file({"mid.to_q.weight": np.zeros((4, 5))}, "unet.safetensors")
    cli("average", "a.safetensors", "b.safetensors", "-o", "mean.safetensors")
    merged = tk.merge("unet.safetensors", "mean.safetensors")
    np.testing.assert_allclose(merged["mid.to_q.weight"].numpy(), mean, atol=1e-6)


def test_a_given_alpha_enters_the_update_also_at_the_old_rank():
    update = save_pipeline_lora("a", "diffusers", 2)
    got = tk.load(tk.average(["a.safetensors"], "mean.safetensors", lora_alpha=8, rank=2, dtype="float64"))
    down, up = (got[name] for name in SPELLINGS["diffusers"])
    np.testing.assert_allclose(up @ down, 4 * update, atol=1e-9)
    save_pipeline_lora("b", "kohya", 2)
    assert "in another way" in refused("average", "a.safetensors", "b.safetensors", "-o", "mixed.safetensors")


def test_factors_that_we_do_not_know_are_refused_unless_they_are_the_same():
    for name, value in {"a": 1, "b": 2}.items():
        save_file({"q.lora_a": np.full((4, 2), value, "f"), "q.lora_b": np.ones((2, 4), "f")}, f"{name}.safetensors")
    assert "q.lora_a" in refused("average", "a.safetensors", "b.safetensors", "-o", "mean.safetensors")
    cli("average", "a.safetensors", "a.safetensors", "-o", "mean.safetensors")
