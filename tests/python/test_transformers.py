"""Hugging Face's Trainer, saving through a run."""

import os
import signal
import sys
from pathlib import Path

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
