"""Hugging Face's Trainer, saving through a run."""

import copy
import json
import os
import signal
import sys
from pathlib import Path

import numpy as np
import peft
import pytest
import torch
import transformers
from support import assert_same, cli, flip, mean_of, refused

import tensorkeep as tk

sys.path.append(str(Path(__file__).with_name("trainings")))
from with_trainer import rows, tiny_model, trainer_for, with_lora

#: With evaluations after steps 6, 12, 18 and 24.
SCORES = {6: 0.5, 12: 0.9, 18: 0.7, 24: 0.1}
BEST = {"metric_for_best_model": "accuracy", "save_strategy": "epoch"}


class Scored(transformers.Trainer):
    def evaluation_loop(self, *arguments, **keywords):
        output = super().evaluation_loop(*arguments, **keywords)
        output.metrics["eval_accuracy"] = SCORES[self.state.global_step]
        self.weights_at = getattr(self, "weights_at", {}) | {self.state.global_step: weights_of(self.model)}
        return output


def weights_of(model):
    return {name: tensor.numpy().copy() for name, tensor in model.state_dict().items()}


def kept(run):
    return [entry.step for entry in run.history() if entry.state == "complete"]


def test_the_best_are_kept_loaded_and_averaged():
    from tokenizers import Tokenizer, models

    trainer = trainer_for(tiny_model(), kind=Scored, load_best_model_at_end=True, **BEST)
    words = Tokenizer(models.WordLevel({"end": 0, "a": 1}, "end"))
    trainer.processing_class = transformers.PreTrainedTokenizerFast(tokenizer_object=words, eos_token="end")
    run = tk.transformers.attach(trainer, tk.Run("run", keep_last=1, keep_best=2))
    trainer.train()
    assert kept(run) == [12, 18, 24] and not list(Path("out").glob("checkpoint-*"))
    assert trainer.state.best_model_checkpoint == run.best()[0].path
    assert_same(weights_of(trainer.model), trainer.weights_at[12])
    assert "tied" not in cli("average", "run", "--best", 2, "-o", "mean/").stderr
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained("mean", output_loading_info=True)
    assert not any(report.values()) and transformers.AutoTokenizer.from_pretrained("mean")("a").input_ids == [1]
    expected = {name: mean_of([trainer.weights_at[step][name] for step in (12, 18)]) for name in weights_of(loaded)}
    assert_same(weights_of(loaded), expected)


@pytest.mark.parametrize("keep_resumable", [None, 1])
def test_a_lora_run_holds_the_adapter_that_peft_loads(keep_resumable):
    trainer = trainer_for(with_lora(tiny_model()), kind=Scored, load_best_model_at_end=True, **BEST)
    run = tk.transformers.attach(trainer, tk.Run("run", keep_resumable=keep_resumable))
    trainer.train()
    assert_same(weights_of(trainer.model), trainer.weights_at[12])
    assert not any("wpe" in name for name in tk.open(run))
    cli("average", "run", "--best", 1, "-o", "adapter/")
    assert {"adapter_config.json", "adapter_model.safetensors"} <= set(os.listdir("adapter"))
    assert_same(weights_of(peft.PeftModel.from_pretrained(tiny_model(), "adapter")), trainer.weights_at[12])


def test_the_trainers_limit_and_metric_count_where_the_run_has_none():
    trainer = trainer_for(tiny_model(), kind=Scored, save_total_limit=1, **BEST)
    run = tk.transformers.attach(trainer, "run")
    trainer.train()
    assert kept(run) == [12, 24] and cli("best", "run").stdout.strip().endswith(Path(run.best()[0].path).name)
    with pytest.raises(tk.Error, match="wants the max eval_accuracy"):
        tk.transformers.attach(
            trainer_for(tiny_model(), load_best_model_at_end=True, **BEST), tk.Run("a", metric="wer")
        )


def train(run="run", resume=None, **options):
    trainer = trainer_for(tiny_model(), **options)
    run and tk.transformers.attach(trainer, run)
    trainer.train(resume)
    return trainer


def test_a_finished_training_takes_no_further_step():
    first, second = train(max_steps=8), train(max_steps=8)
    assert second.state.global_step == 8 and kept(tk.Run("run")) == [2, 4, 6, 8]
    assert_same(weights_of(second.model), weights_of(first.model))


def test_it_takes_over_from_the_trainers_own_checkpoints_and_never_goes_back_to_them():
    train(None, max_steps=4)
    train(resume=True, max_steps=8)
    with pytest.warns(tk.TensorkeepWarning, match="going on from step 8"):
        train(resume="out/checkpoint-4", max_steps=10)
    run = tk.Run("run")
    assert kept(run) == [6, 8, 10]
    with pytest.warns(tk.TensorkeepWarning, match="rolls the run back"):
        train(resume=run.history()[0].path, max_steps=7)
    assert run.latest().step == 7


def test_a_damaged_step_is_passed_over():
    train(max_steps=4)
    flip(Path(tk.Run("run").latest().path, "rank-00000.state.safetensors"), -1)
    with pytest.warns(tk.TensorkeepWarning, match="passed over step 4"):
        train(max_steps=3)
    assert tk.Run("run").latest().step == 3


def test_sigterm_saves_and_early_stopping_keeps_its_patience():
    class Preempt(transformers.TrainerCallback):
        def on_step_begin(self, arguments, state, control, **others):
            state.global_step == 18 and os.kill(os.getpid(), signal.SIGTERM)

    def callbacks():
        return [transformers.EarlyStoppingCallback(2)]

    with pytest.raises(SystemExit, match="143"):
        train(kind=Scored, callbacks=[*callbacks(), Preempt()], num_train_epochs=9, **BEST)
    assert tk.Run("run").latest().step == 19
    assert train(kind=Scored, callbacks=callbacks(), num_train_epochs=9, **BEST).state.global_step == 24


def test_a_trainer_too_old_to_resume_is_refused_before_it_trains(monkeypatch):
    monkeypatch.delattr(transformers.Trainer, "get_resumed_dataloader")
    with pytest.raises(tk.Error, match="upgrade"):
        tk.transformers.attach(trainer_for(tiny_model()), "run")


def test_what_a_subclass_keeps_is_named_or_given():
    class Averaging(transformers.Trainer):
        def _save_checkpoint(self, *arguments):
            raise AssertionError

    with pytest.warns(tk.TensorkeepWarning, match=r"Averaging\._save_checkpoint is no longer called"):
        tk.transformers.attach(trainer_for(tiny_model(), kind=Averaging), "run")
    for steps, state in [(2, {"seen": torch.ones(2)}), (3, {"seen": torch.zeros(2)})]:
        trainer = trainer_for(tiny_model(), kind=Averaging, max_steps=steps)
        tk.transformers.attach(trainer, "run", state=state)
        trainer.train()
    assert state["seen"].tolist() == [1, 1]


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, arguments, state, control, **others):
        control.should_training_stop |= state.global_step == self.step


class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(rows(14))


class WithOwnLoss(transformers.Trainer):
    """As sentence-transformers' SoftmaxLoss has weights."""

    def create_optimizer(self):
        self.scale = torch.nn.Parameter(torch.ones(1))
        self.optimizer = torch.optim.Adam([*self.model.parameters(), self.scale], 0.1)

    def compute_loss(self, model, inputs, return_outputs=False, **others):
        outputs, self.scale.grad = model(**inputs), None
        return (outputs.loss, outputs) if return_outputs else outputs.loss * self.scale.sum()


@pytest.mark.filterwarnings("error::tensorkeep.TensorkeepWarning")
@pytest.mark.parametrize(
    ("stops", "is_stream", "options"),
    [([3, 9], False, {"save_strategy": "epoch"}), ([3], False, {"kind": WithOwnLoss}), ([3, 4, 6, 10, 11], True, {})],
)
def test_a_training_that_a_callback_stops_goes_on_exactly(stops, is_stream, options):
    def train_until(stop, run):
        trainer = trainer_for(tiny_model(), callbacks=[StopAt(stop)], max_steps=11, **options)
        trainer.train_dataset = Stream() if is_stream else trainer.train_dataset
        run and tk.transformers.attach(trainer, run)
        trainer.train()
        return weights_of(trainer.model)

    for stop in stops:
        train_until(stop, "run")
    assert_same(train_until(None, "run"), train_until(None, None))


def test_scores_count_that_come_after_the_callbacks_or_after_the_last_step():
    class Late(transformers.Trainer):
        def train(self, **keywords):
            return super().train(**keywords)

        def evaluate(self, *arguments, **keywords):
            return super().evaluate(*arguments, **keywords) | {"eval_steps": self.state.global_step}

    train(tk.Run("run", metric="eval_steps", mode="max"), kind=Late, max_steps=9)
    assert [entry.step for entry in tk.Run("run").best(2)] == [9, 6]
    assert train(tk.Run("other", metric="wer"), max_steps=2).state.best_model_checkpoint is None


def test_a_best_between_two_saves_is_loaded():
    options = {**BEST, "save_strategy": "steps", "eval_strategy": "steps", "eval_steps": 6, "save_steps": 18}
    trainer = train(kind=Scored, load_best_model_at_end=True, **options)
    assert_same(weights_of(trainer.model), trainer.weights_at[12])


def test_a_training_that_stopped_early_stays_stopped():
    for patience, steps in [(1, 18), (1, 18), (2, 24)]:
        callbacks = [transformers.EarlyStoppingCallback(patience)]
        assert train(kind=Scored, callbacks=callbacks, num_train_epochs=9, **BEST).state.global_step == steps


def test_an_evaluation_at_the_start_is_not_repeated_by_a_resume():
    class Improving(transformers.Trainer):
        def evaluation_loop(self, *arguments, **keywords):
            output = super().evaluation_loop(*arguments, **keywords)
            output.metrics["eval_accuracy"] = self.state.global_step
            return output

    for steps in (6, 8):
        callbacks = [transformers.EarlyStoppingCallback(1)]
        trainer = train(kind=Improving, callbacks=callbacks, eval_on_start=True, max_steps=steps, **BEST)
        assert trainer.state.global_step == steps


def test_an_adapter_takes_its_share_of_the_base_and_knows_the_rest():
    def train_on(change, **options):
        model = tiny_model()
        change(model).data.add_(1)
        trainer = trainer_for(with_lora(model, bias="all"), max_steps=2)
        tk.transformers.attach(trainer, "run", **options)
        trainer.train()
        return weights_of(trainer.model)

    first = train_on(lambda model: torch.ones(1))
    assert_same(train_on(lambda model: model.transformer.h[0].ln_1.bias), first)
    cli("average", "run", "--last", 1, "-o", "adapter/")
    assert all(name.startswith("base_model.") for name in tk.open("adapter"))
    with pytest.raises(tk.MismatchError, match=r"another base.*wpe.weight differs"):
        train_on(lambda model: model.transformer.wpe.weight)
    train_on(lambda model: model.transformer.wpe.weight, may_differ="base")


def train_adapted(model, steps=2, run="run"):
    trainer = trainer_for(model, max_steps=steps)
    tk.transformers.attach(trainer, run)
    trainer.train()
    return model.eval()


def test_an_adapter_goes_on_with_its_base_in_another_dtype_but_not_with_another_scale():
    train_adapted(with_lora(tiny_model()))
    train_adapted(with_lora(tiny_model().bfloat16().float()), steps=4)
    rescaled = with_lora(tiny_model())
    rescaled.peft_config["default"].lora_alpha += 1
    with pytest.raises(tk.MismatchError, match="may_differ='lora_alpha'"):
        train_adapted(rescaled, steps=6)


def test_a_step_knows_the_base_that_it_is_merged_into():
    model = train_adapted(with_lora(tiny_model()), run=tk.Run("run", keep_resumable=1))
    tiny_model().save_pretrained("base")
    tiny_model().bfloat16().save_pretrained("narrow")
    (tuned := tiny_model()).transformer.h[0].ln_1.weight.data.mul_(1.05)
    tuned.save_pretrained("tuned")
    cli("merge", "base", "run", "-o", "model/")
    tokens = torch.arange(4)[None]
    torch.testing.assert_close(type(tuned).from_pretrained("model")(tokens).logits, model(tokens).logits)
    cli("merge", "narrow", "run", "-o", "narrow_model/")
    cli("average", "run", "--last", 1, "-o", "adapter/")
    for adapter in ("run", "adapter"):
        assert "ln_1.weight" in refused("merge", "tuned", adapter, "-o", "other/")
    cli("merge", "tuned", "run", "-o", "other/", "--may-differ", "base")


@pytest.mark.parametrize("is_wrapped", [True, False])
def test_an_exported_adapter_has_the_weights_that_were_unfrozen(is_wrapped):
    model = with_lora(tiny_model())
    if not is_wrapped:
        config, model = model.peft_config["default"], tiny_model()
        model.add_adapter(config)
    for name, weight in model.named_parameters():
        if ".ln_" in name or "wte" in name or "base_layer.weight" in name:
            weight.requires_grad = True
    train_adapted(model)
    tiny_model().save_pretrained("base")
    cli("average", "run", "--last", 1, "-o", "adapter/")
    tokens = torch.arange(4)[None]
    expected = model(tokens).logits
    torch.testing.assert_close(peft.PeftModel.from_pretrained(tiny_model(), "adapter")(tokens).logits, expected)
    for adapter in ("run", "adapter"):
        cli("merge", "base", adapter, "-o", f"of_{adapter}/")
        torch.testing.assert_close(type(tiny_model()).from_pretrained(f"of_{adapter}")(tokens).logits, expected)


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


def test_the_export_has_the_last_configuration_and_no_moving_average():
    class Writer(transformers.TrainerCallback):
        def on_save(self, arguments, state, control, model, **others):
            model.config.note = state.global_step
            state.global_step == 2 and Path("out/checkpoint-2/note").touch()

    trainer = trainer_for(tiny_model(), callbacks=[Writer()], max_steps=4)
    with pytest.raises(tk.Error, match="own state has a 'scheduler'"):
        tk.transformers.attach(trainer, "run", state={"scheduler": 1})
    tk.transformers.attach(trainer, "run", state={"ema": tiny_model()})
    trainer.train()
    cli("convert", "run", "model/")
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained("model", output_loading_info=True)
    assert not any(report.values()) and loaded.config.note == 4 and os.listdir("out") == ["checkpoint-2"]


def test_a_wrapper_that_saves_itself_is_exported_as_it_would():
    class Wrapper(torch.nn.Sequential):
        def forward(self, input_ids, labels):
            return self[0](input_ids=input_ids, labels=labels)

        def save_pretrained(self, folder):
            self[0].save_pretrained(folder)
            Path(folder, "pooling.json").write_text("{}")

    trainer = trainer_for(Wrapper(tiny_model()), max_steps=2, eval_strategy="no")
    tk.transformers.attach(trainer, "run")
    trainer.train()
    cli("average", "run", "--last", 1, "-o", "model/")
    assert Path("model/pooling.json").exists()
    assert_same(weights_of(transformers.GPT2LMHeadModel.from_pretrained("model")), weights_of(trainer.model[0]))
