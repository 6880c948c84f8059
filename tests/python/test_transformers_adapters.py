"""What a Trainer's adapter keeps of its base, so that a resume and a merge give the model that was trained."""

import copy
import json
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from support import cli

import tensorkeep as tk

sys.path.append(str(Path(__file__).with_name("trainings")))
from with_trainer import rows, trainer_for


def train_classifier(model, inputs, steps, run="run", **options):
    arguments = transformers.TrainingArguments(
        "out", max_steps=steps, save_steps=2, learning_rate=0.01, use_cpu=True, report_to=[], disable_tqdm=True
    )
    arguments.remove_unused_columns = False
    [(name, batch)] = inputs.items()
    data = [{name: one, "labels": i % 2} for i, one in enumerate(batch)]
    trainer = transformers.Trainer(model, arguments, train_dataset=data)
    tk.transformers.attach(trainer, run, **options)
    trainer.train()
    return model.eval()(**inputs).logits


def assert_logits(model, inputs, expected):
    torch.testing.assert_close(model.eval()(**inputs).logits, expected)


def adapted(model, is_wrapped=True, **settings):
    config = peft.LoraConfig(r=2, modules_to_save=["classifier"], **settings)
    if is_wrapped:
        return peft.get_peft_model(model, config)
    model.add_adapter(config)
    return model


RESNET = transformers.AutoModelForImageClassification
IMAGES = {"pixel_values": torch.randn(8, 3, 16, 16, generator=torch.Generator().manual_seed(0)) + 1}


def save_resnet():
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], layer_type="basic")
    RESNET.from_config(config).save_pretrained("base")


def adapted_resnet(is_wrapped=True):
    return adapted(RESNET.from_pretrained("base"), is_wrapped, target_modules=["convolution"])


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_an_exported_adapter_has_the_statistics_that_training_changed(is_wrapped):
    save_resnet()
    expected = train_classifier(adapted_resnet(is_wrapped), IMAGES, 4, tk.Run("run", keep_resumable=1))
    torch.testing.assert_close(train_classifier(adapted_resnet(is_wrapped), IMAGES, 4), expected)
    cli("convert", "run", "adapter/")
    assert_logits(peft.PeftModel.from_pretrained(RESNET.from_pretrained("base"), "adapter"), IMAGES, expected)
    assert_logits(RESNET.from_pretrained("adapter"), IMAGES, expected)
    cli("merge", "base", "run", "-o", "model/")
    assert_logits(RESNET.from_pretrained("model"), IMAGES, expected)

    steps = []
    for entry in tk.Run("run").history():
        cli("merge", "base", entry.path, "-o", f"at_{entry.step}/")
        steps.append(RESNET.from_pretrained(f"at_{entry.step}").state_dict())
    mean = RESNET.from_pretrained("base")
    mean.load_state_dict({name: (steps[0][name] + steps[1][name]) / 2 for name in steps[0]})
    cli("average", "run", "--last", 2, "-o", "mean/")
    assert_logits(RESNET.from_pretrained("mean"), IMAGES, mean(**IMAGES).logits)


def test_an_adapter_on_frozen_batch_norms_is_merged():
    class Detecting(transformers.Trainer):
        def compute_loss(self, model, inputs, **others):
            return model(**inputs).logits.square().mean()

    backbone = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[1], out_features=["stage1"])
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    kind = transformers.DetrForObjectDetection
    kind(transformers.DetrConfig(backbone_config=backbone, num_queries=3, **sizes)).save_pretrained("base")
    model = peft.get_peft_model(
        kind.from_pretrained("base"), peft.LoraConfig(r=2, target_modules=["q_proj", "convolution"])
    )
    arguments = transformers.TrainingArguments(
        "out", max_steps=2, learning_rate=0.01, use_cpu=True, report_to=[], disable_tqdm=True
    )
    arguments.remove_unused_columns = False
    trainer = Detecting(model, arguments, train_dataset=[{"pixel_values": one} for one in IMAGES["pixel_values"]])
    tk.transformers.attach(trainer, "run")
    trainer.train()
    assert "unfrozen" not in tk.open("run").tree
    cli("merge", "base", "run", "-o", "model/")
    assert_logits(kind.from_pretrained("model"), IMAGES, model.eval()(**IMAGES).logits)


DEBERTA = transformers.AutoModelForSequenceClassification
TEXTS = {"input_ids": torch.stack(rows(8))}


def save_deberta():
    """Without the pooler, which its classifier uses."""
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.DebertaV2Config(vocab_size=32, initializer_range=0.5, **sizes)
    transformers.DebertaV2Model(config).save_pretrained("base")


def adapted_deberta(seed, is_wrapped=True, targets=("query_proj",)):
    torch.manual_seed(seed)
    return adapted(DEBERTA.from_pretrained("base"), is_wrapped, target_modules=list(targets))


@pytest.mark.parametrize(("is_wrapped", "targets"), [(True, ["query_proj"]), (True, ["dense"]), (False, ["dense"])])
def test_frozen_layers_that_the_bases_files_lack_are_resumed_and_exported(is_wrapped, targets):
    save_deberta()
    expected = train_classifier(adapted_deberta(0, is_wrapped, targets), TEXTS, 2)
    assert all(".pooler." in f".{name}" for name in tk.open("run").tree["unfrozen"])
    torch.testing.assert_close(train_classifier(adapted_deberta(1, is_wrapped, targets), TEXTS, 2), expected)
    # A copy does not show what was loaded.
    expected = train_classifier(copy.deepcopy(adapted_deberta(2, is_wrapped, targets)), TEXTS, 4)
    cli("convert", "run", "adapter/")
    assert_logits(peft.PeftModel.from_pretrained(DEBERTA.from_pretrained("base"), "adapter"), TEXTS, expected)
    assert_logits(DEBERTA.from_pretrained("adapter"), TEXTS, expected)


@pytest.mark.parametrize("targets", [["query_proj"], ["dense"]])
def test_frozen_layers_that_the_bases_files_lack_are_merged(targets):
    save_deberta()
    expected = train_classifier(adapted_deberta(0, targets=targets), TEXTS, 2)
    cli("convert", "run", "adapter/")
    for adapter in ("run", "adapter"):
        cli("merge", "base", adapter, "-o", f"of_{adapter}/")
        assert_logits(DEBERTA.from_pretrained(f"of_{adapter}"), TEXTS, expected)


def test_a_weight_that_was_trained_stays_in_the_steps_once_it_is_frozen():
    def train(steps, is_trained):
        model = adapted_deberta(0)
        model.base_model.model.deberta.embeddings.LayerNorm.requires_grad_(is_trained)
        arguments = transformers.TrainingArguments("out", max_steps=steps, use_cpu=True, report_to=[])
        data = [{"input_ids": one, "labels": i % 2} for i, one in enumerate(TEXTS["input_ids"])]
        optimizer = torch.optim.AdamW(model.parameters(), 0.1)
        trainer = transformers.Trainer(model, arguments, train_dataset=data, optimizers=(optimizer, None))
        tk.transformers.attach(trainer, "run")
        trainer.train()
        return model.eval()(**TEXTS).logits

    save_deberta()
    train(2, is_trained=True)
    expected = train(4, is_trained=False)
    cli("merge", "base", "run", "-o", "model/")
    assert_logits(DEBERTA.from_pretrained("model"), TEXTS, expected)


def test_a_step_without_the_new_layers_needs_the_same_seed():
    save_deberta()
    expected = train_classifier(copy.deepcopy(adapted_deberta(0)), TEXTS, 2)
    assert "unfrozen" not in tk.open("run").tree
    with pytest.raises(tk.MismatchError, match="same seed"):
        train_classifier(adapted_deberta(1), TEXTS, 2)
    with pytest.warns(tk.TensorkeepWarning, match="pooler.* only if the seed is the same"):
        torch.testing.assert_close(train_classifier(adapted_deberta(0), TEXTS, 2), expected)


def test_a_step_resumes_that_has_its_statistics_among_the_other_buffers(monkeypatch):
    save_resnet()
    with monkeypatch.context() as patch:
        patch.setattr("tensorkeep._transformers_model._is_statistic", lambda name: False)
        expected = train_classifier(adapted_resnet(), IMAGES, 2)
    assert "unfrozen" not in tk.open("run").tree
    torch.testing.assert_close(train_classifier(adapted_resnet(), IMAGES, 2), expected)


LLAMA = {"vocab_size": 32, "hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_a_merge_has_the_settings_that_the_training_gave_its_base():
    kind = transformers.LlamaForSequenceClassification
    config = transformers.LlamaConfig(**LLAMA, pad_token_id=0, initializer_range=0.5, id2label={0: "bad", 1: "good"})
    kind(config).save_pretrained("base")
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 1e4}
    model = kind.from_pretrained("base", rope_parameters=rope, id2label={0: "ham", 1: "spam"}, use_cache=False)
    model.config.pad_token_id = 2
    texts = {"input_ids": TEXTS["input_ids"].index_fill(1, torch.tensor([-2, -1]) + TEXTS["input_ids"].shape[1], 2)}
    expected = train_classifier(peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS")), texts, 4)
    cli("average", "run", "--last", 1, "-o", "adapter/")
    for adapter in ("run", "adapter"):
        cli("merge", "base", adapter, "-o", f"of_{adapter}/")
        merged = kind.from_pretrained(f"of_{adapter}")
        assert_logits(merged, texts, expected)
        assert merged.config.id2label == {0: "ham", 1: "spam"} and merged.config.use_cache


def train_and_merge(model, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **settings))
    trainer = trainer_for(model)
    tk.transformers.attach(trainer, "run")
    trainer.train()
    cli("merge", "base", "run", "-o", "model/")
    return model.eval()


@pytest.mark.parametrize("has_files", [True, False])
@pytest.mark.parametrize("factor", [2.0, 4.0])
def test_a_base_of_transformers_4_keeps_its_form_in_a_merge(factor, has_files):
    kind = transformers.LlamaForCausalLM
    kind(transformers.LlamaConfig(**LLAMA, initializer_range=0.5)).save_pretrained("base")
    old = json.loads(Path("base/config.json").read_text())
    del old["rope_parameters"]
    old |= {"rope_theta": 5e5, "rope_scaling": {"rope_type": "linear", "factor": 2.0}}
    Path("base/config.json").write_text(json.dumps(old))
    model = kind.from_pretrained("base")
    model.config.rope_parameters["factor"] = factor
    model = kind.from_pretrained("base", config=model.config)
    model.name_or_path = "base" if has_files else ""
    model.config.id2label = {np.int64(0): np.str_("a"), np.int64(1): "b"}
    model.generation_config.sequence_bias = {(4, 5): -1.0}
    model.generation_config.use_cache = False
    expected = train_and_merge(model)(**TEXTS).logits
    merged, written = kind.from_pretrained("model"), json.loads(Path("model/config.json").read_text())
    assert_logits(merged, TEXTS, expected)
    assert written["rope_scaling"]["factor"] == factor and "rope_parameters" not in written
    assert merged.config.id2label == {0: "a", 1: "b"} and merged.generation_config.use_cache is not False


def test_a_flat_configuration_gets_no_part_of_a_tower():
    kind = transformers.Qwen2_5_VLForConditionalGeneration
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 8}
    flat = {**LLAMA, "num_key_value_heads": 2, "model_type": "qwen2_5_vl", "vision_config": vision}
    flat |= {"rope_theta": 1e6, "rope_scaling": {"type": "mrope", "mrope_section": [1, 1, 0]}}
    kind(kind.config_class.from_dict(copy.deepcopy(flat))).save_pretrained("base")
    Path("base/config.json").write_text(json.dumps(flat))
    model = kind.from_pretrained("base")
    model.config.text_config.pad_token_id = 3
    expected = train_and_merge(model, target_modules=["q_proj"])(**TEXTS).logits
    assert json.loads(Path("model/config.json").read_text()) == flat | {"pad_token_id": 3}
    assert_logits(kind.from_pretrained("model"), TEXTS, expected)


@pytest.mark.parametrize("ends", [2, [2, 7]])
def test_a_merge_stops_generating_where_the_training_did(ends):
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).save_pretrained("base")
    model = transformers.LlamaForCausalLM.from_pretrained("base")
    model.generation_config.eos_token_id = ends
    trainer = trainer_for(peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="CAUSAL_LM")))
    tk.transformers.attach(trainer, "run")
    trainer.train()
    assert Path(tk.Run("run").latest().path, "generation_config.json").exists() == (ends != 2)
    cli("merge", "base", "run", "-o", "model/")
    assert transformers.GenerationConfig.from_pretrained("model").eos_token_id == ends
    assert Path("model/config.json").read_bytes() == Path("base/config.json").read_bytes()


def test_a_classifier_with_more_tokens_needs_no_language_head():
    transformers.LlamaForCausalLM(transformers.LlamaConfig(**LLAMA)).save_pretrained("base")
    kind = transformers.LlamaForSequenceClassification
    model = kind.from_pretrained("base", pad_token_id=32, vocab_size=40, ignore_mismatched_sizes=True)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, task_type="SEQ_CLS", init_lora_weights=False))
    model.save_pretrained("adapter", save_embedding_layers=True)
    cli("merge", "base", "adapter", "-o", "model/")
    texts = {"input_ids": torch.tensor([[1, 39, 5]])}
    assert_logits(kind.from_pretrained("model"), texts, model.eval()(**texts).logits)


def test_pefts_own_adapter_on_batch_norms_gets_its_labels_and_a_note():
    save_resnet()
    model = RESNET.from_pretrained("base", num_labels=3, ignore_mismatched_sizes=True)
    model = adapted(model, target_modules=["convolution"])
    model.save_pretrained("adapter")
    assert "no batch-norm statistics" in cli("merge", "base", "adapter", "-o", "model/").stderr
    assert_logits(RESNET.from_pretrained("model"), IMAGES, model.eval()(**IMAGES).logits)
