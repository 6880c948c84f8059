"""An output with a base's side files still ends, pads and chats as the Trainer trained it to."""

from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from support import cli, refused
from tokenizers import Tokenizer, models

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def base():
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(8)}, unk_token="w0"))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w1", eos_token="w2")
    tokenizer.chat_template = "old"
    tokenizer.save_pretrained("base")
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=8, **sizes)).save_pretrained("base")


def train(name, has_adapter=False, **tokens):
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained("base"), hf.AutoTokenizer.from_pretrained("base")
    for key, value in tokens.items():
        setattr(tokenizer, key, value)
    if has_adapter:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(0, 8, (4, 4))]
    arguments = hf.TrainingArguments(name, max_steps=1, report_to=[], use_cpu=True, disable_tqdm=True)
    hf.Trainer(model, arguments, hf.default_data_collator, train_dataset=rows, processing_class=tokenizer).train()
    return model


@pytest.mark.parametrize(
    ("has_adapter", "command"),
    [
        (True, ["merge", "base", "run"]),
        (True, ["merge", "base", "run", "--like", "base"]),
        (False, ["merge", "base", "run"]),
        (False, ["convert", "run", "--like", "base"]),
    ],
)
def test_the_special_tokens_and_the_template_are_the_trainings(has_adapter, command):
    trained = train("run", has_adapter, eos_token="w5", pad_token="w3", chat_template="new")
    cli(*command, "-o", "out/")
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained("out"), hf.AutoTokenizer.from_pretrained("out")
    assert (tokenizer.eos_token, tokenizer.chat_template) == ("w5", "new")
    assert model.generation_config.eos_token_id == [5, 2]
    for key in ("bos_token_id", "eos_token_id", "pad_token_id"):
        assert getattr(model.config, key) == getattr(trained.config, key)
        assert getattr(model.generation_config, key) == getattr(trained.generation_config, key)


def test_an_unchanged_tokenizer_leaves_the_bases_configurations_as_they_are():
    train("run", has_adapter=True)
    cli("merge", "base", "run", "-o", "out/")
    for name in ("config.json", "generation_config.json"):
        assert Path("out", name).read_bytes() == Path("base", name).read_bytes()


def test_several_fine_tunes_may_pad_otherwise_but_not_end_otherwise():
    train("padded", pad_token="w2")
    train("other_padded", pad_token="w3")
    train("chat", eos_token="w5")
    cli("merge", "base", "padded", "other_padded", "-o", "out/")
    assert "eos_token" in refused("merge", "base", "padded", "chat", "-o", "wrong/")


def test_what_the_training_did_not_save_stays_the_bases():
    train("run", chat_template="new")
    Path("base/tokenizer.model").write_text("pieces")
    Path("base/chat_template.json").write_text('{"chat_template": "old"}')
    hf.GenerationConfig(eos_token_id=[2, 4]).save_pretrained("base")
    cli("convert", "run", "--like", "base", "-o", "out/")
    assert Path("out/tokenizer.model").read_text() == "pieces"
    assert [path.read_text() for path in Path("out").glob("chat_template.*")] == ["new"]
    assert hf.GenerationConfig.from_pretrained("out").eos_token_id == [2, 4]
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        Path("run/checkpoint-1", name).unlink()
    cli("convert", "run", "--like", "base", "-o", "bare/")
    assert hf.AutoTokenizer.from_pretrained("bare").eos_token == "w2"


def test_a_processor_keeps_its_template_while_the_tokenizers_is_unchanged():
    train("run", has_adapter=True)
    Path("base/chat_template.json").write_text('{"chat_template": "with images"}')
    cli("merge", "base", "run", "-o", "out/")
    assert Path("out/chat_template.json").read_bytes() == Path("base/chat_template.json").read_bytes()


@pytest.mark.parametrize("command", [["merge", "base", "tuned"], ["convert", "tuned", "--like", "base"]])
def test_settings_of_generation_are_kept_without_a_tokenizer(command):
    model = hf.AutoModelForCausalLM.from_pretrained("base")
    model.generation_config.max_new_tokens = 77
    model.save_pretrained("tuned")
    cli(*command, "-o", "out/")
    assert hf.GenerationConfig.from_pretrained("out").max_new_tokens == 77
    assert hf.AutoTokenizer.from_pretrained("out").eos_token == "w2"


def test_a_model_that_counts_positions_from_its_padding_keeps_that_id():
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = hf.RobertaConfig(vocab_size=8, pad_token_id=0, is_decoder=True, initializer_range=0.5, **sizes)
    hf.RobertaForCausalLM(config).save_pretrained("base")
    trained, row = train("run", has_adapter=True, pad_token="w3").eval(), torch.tensor([[4, 5, 6]])
    cli("merge", "base", "run", "-o", "out/")
    torch.testing.assert_close(hf.AutoModelForCausalLM.from_pretrained("out")(row).logits, trained(row).logits)
    # Its own configuration has the new id, and does not say which of the two it was built with.
    train("whole", pad_token="w3")
    assert "pad_token_id" in refused("merge", "base", "whole", "-o", "other/")
