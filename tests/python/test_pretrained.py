"""Hugging Face's folders and runs in `transcribe` and `generate`, judged by Transformers."""

import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import soundfile
import tokenizers
import torch
import transformers as hf
from speech_models import WORDS, texts, write_test_set
from support import COMMAND, cli

import tensorkeep as tk

pytestmark = pytest.mark.filterwarnings("ignore")
LAYERS = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
SPECIAL = [
    "<|endoftext|>",
    "<|startoftranscript|>",
    "<|en|>",
    "<|de|>",
    "<|translate|>",
    "<|transcribe|>",
    "<|notimestamps|>",
]


def ctc_tokenizer():
    """As the usual recipes make it, but with a letter for each word."""
    Path("letters.json").write_text(json.dumps({name: i for i, name in enumerate([*"abcd|", "[UNK]", "[PAD]"])}))
    return hf.Wav2Vec2CTCTokenizer("letters.json", unk_token="[UNK]", pad_token="[PAD]")


def wav2vec2():
    torch.manual_seed(0)
    processor = hf.Wav2Vec2Processor(hf.Wav2Vec2FeatureExtractor(), tokenizer := ctc_tokenizer())
    convolutions = {
        "conv_dim": [32, 32],
        "conv_kernel": [64, 25],
        "conv_stride": [32, 25],
        "num_conv_pos_embeddings": 4,
    }
    quiet = dict.fromkeys(
        ["mask_time_prob", "layerdrop", "hidden_dropout", "attention_dropout", "activation_dropout"], 0.0
    )
    ids = {"vocab_size": len(tokenizer), "pad_token_id": tokenizer.pad_token_id, "ctc_loss_reduction": "mean"}
    return processor, hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**LAYERS, **convolutions, **quiet, **ids))


def features_of(processor, path):
    return processor.feature_extractor(soundfile.read(path)[0], sampling_rate=16000, return_tensors="pt")


def their_ctc(processor, model, paths):
    model.eval()
    ids = [model(**features_of(processor, path)).logits[0].argmax(-1) for path in paths]
    return [" ".join(re.sub("</?s>", "", processor.decode(row)).split()) for row in ids]


def test_a_trainers_run_is_scored_and_greedily_averaged_as_it_stands():
    processor, model = wav2vec2()
    paths, said = write_test_set("all.jsonl", 32, noise=0.1)
    spelled = [" ".join("abcd"[WORDS.index(word)] for word in text.split()) for text in said]
    rows = [
        {
            "input_values": features_of(processor, path).input_values[0],
            "labels": torch.tensor(processor.tokenizer(text).input_ids),
        }
        for path, text in zip(paths[8:], spelled[8:], strict=True)
    ]
    Path("dev.tsv").write_text(
        "file\ttext\n" + "".join(f"{path}\t{text}\n" for path, text in zip(paths[:8], spelled, strict=False))
    )
    arguments = hf.TrainingArguments(
        "run", max_steps=120, save_steps=40, learning_rate=0.005, report_to=[], disable_tqdm=True
    )
    # The recipes save the tokenizer once, beside the checkpoints.
    processor.tokenizer.save_pretrained("run")
    hf.Trainer(model, arguments, train_dataset=rows, processing_class=processor.feature_extractor).train()

    def their_rate(folder):
        heard = their_ctc(processor, hf.Wav2Vec2ForCTC.from_pretrained(folder), paths[:8])
        return tk.error_rates(spelled[:8], heard)["wer"]

    cli("watch", "run", "--timeout", 0, "--exec", f"{COMMAND} transcribe {{}} dev.tsv")
    rates = {entry.path: entry.metrics["wer"] for entry in tk.Run("run").history()}
    assert rates == pytest.approx({path: their_rate(path) for path in rates}, abs=1e-5)
    assert len(rates) == 3 and min(rates.values()) < max(rates.values())
    evaluator = f"{COMMAND} transcribe run dev.tsv --weights {{}}"
    done = cli("average", "run", "--best", 2, "--metric", "wer", "--greedy", "--exec", evaluator, "-o", "best/")
    assert their_rate("best") == pytest.approx(float(re.findall(r"wer (\S+), kept", done.stderr)[-1]), abs=1e-5)
    assert tk.Transcriber("best").transcribe("dev.tsv")["wer"] == pytest.approx(their_rate("best"))
    shutil.copytree("best", "other")
    Path("other/vocab.json").write_text(json.dumps({name: i for i, name in enumerate(["[PAD]", *"abcd|", "[UNK]"])}))
    shutil.copytree("run/checkpoint-40", "alone")
    with pytest.raises(tk.MismatchError, match="another tokenizer"):
        tk.Transcriber("other", weights="alone")
    tk.average("run", "last/", last=3)
    theirs = their_ctc(processor, hf.Wav2Vec2ForCTC.from_pretrained("last"), paths)
    assert texts(tk.Transcriber("run", last=3).transcribe(*paths)) == theirs


def test_weights_of_any_kind_and_a_model_that_is_being_trained():
    processor, model = wav2vec2()
    paths, _ = write_test_set("test.jsonl", 3)
    model.save_pretrained("base")
    processor.save_pretrained("base")
    plain = their_ctc(processor, model, paths)
    with tk.Run("own") as run:
        model.lm_head.weight.data.normal_()
        run.save(1, {"model": model})
    assert (
        texts(tk.Transcriber("base", weights="own").transcribe(*paths)) == their_ctc(processor, model, paths) != plain
    )
    settings = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, lora_dropout=0.9)
    adapted = peft.get_peft_model(hf.Wav2Vec2ForCTC.from_pretrained("base"), settings)
    adapted.save_pretrained("lora", save_embedding_layers=False)
    theirs = their_ctc(processor, adapted, paths)
    assert texts(tk.Transcriber("base", weights="lora").transcribe(*paths)) == theirs != plain
    assert texts(tk.Transcriber(adapted.train(), processor=processor).transcribe(*paths)) == theirs
    assert all(module.training for module in adapted.modules())
    with pytest.raises(tk.Error, match="give its base's folder"):
        tk.Transcriber("lora")
    shutil.copytree("base", "headless", ignore=shutil.ignore_patterns("*.safetensors"))
    tk.convert("base/model.safetensors", "headless/model.safetensors", drop="lm_head")
    with pytest.raises(tk.Error, match="lacks 2 of the weights"):
        tk.Transcriber("headless")


def test_code_in_a_folder_is_not_run():
    Path("model").mkdir()
    tk.save({"w": torch.ones(1)}, "model/model.safetensors")
    Path("model/own.py").write_text("open('ran', 'w')")
    Path("model/config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    with pytest.raises(tk.Error, match="Transformers cannot load it"):
        tk.Generator("model")
    assert not Path("ran").exists()


def test_other_features_are_computed_by_their_own_extractor():
    torch.manual_seed(0)
    processor = hf.Wav2Vec2BertProcessor(hf.SeamlessM4TFeatureExtractor(), tokenizer := ctc_tokenizer())
    model = hf.Wav2Vec2BertForCTC(
        hf.Wav2Vec2BertConfig(**LAYERS, vocab_size=len(tokenizer), pad_token_id=tokenizer.pad_token_id)
    )
    model.save_pretrained("model")
    processor.save_pretrained("model")
    paths, _ = write_test_set("test.jsonl", 2)
    theirs = their_ctc(processor, model, paths)
    assert texts(tk.Transcriber("model").transcribe(*paths)) == theirs and all(theirs)
    assert texts(tk.Transcriber(model, processor=processor).transcribe(*paths)) == theirs


def word_tokenizer(special):
    names = [*special, *(f"w{i}" for i in range(len(special), 40))]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({name: i for i, name in enumerate(names)}, "w39"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer.add_special_tokens(special)
    return tokenizer


def save_whisper(**generation):
    torch.manual_seed(1)
    ids = {"decoder_start_token_id": 1, "eos_token_id": 0, "pad_token_id": 0, "bos_token_id": 0}
    sizes = {
        f"{side}_{name}": size
        for side in ("encoder", "decoder")
        for name, size in [("layers", 1), ("attention_heads", 2), ("ffn_dim", 16)]
    }
    model = hf.WhisperForConditionalGeneration(
        hf.WhisperConfig(vocab_size=40, d_model=16, max_target_positions=12, init_std=0.4, **sizes, **ids)
    )
    # So that it says more than the last token again.
    model.model.decoder.layers[0].self_attn.out_proj.weight.data *= 10
    model.save_pretrained("whisper")
    hf.WhisperFeatureExtractor().save_pretrained("whisper")
    word_tokenizer(SPECIAL).save("whisper/tokenizer.json")
    languages = {"lang_to_id": {"<|en|>": 2, "<|de|>": 3}, "task_to_id": {"translate": 4, "transcribe": 5}}
    usual = {
        "is_multilingual": True,
        "no_timestamps_token_id": 6,
        "max_length": 12,
        "suppress_tokens": [1, 2, 3, 4, 5, 6],
    }
    # Ids past the last special one would be time stamps.
    Path("whisper/generation_config.json").write_text(json.dumps({**ids, **languages, **usual, **generation}))


def test_whisper_is_prompted_as_transformers_prompts_it():
    (path,), _ = write_test_set("test.jsonl", 1)
    heard = set()
    for saved, given in [
        ({}, {}),
        ({"language": "german"}, {}),
        ({"language": "<|de|>", "task": "translate"}, {}),
        ({"language": "de"}, {"language": "en"}),
        ({"forced_decoder_ids": [[1, 3], [2, 4], [3, 6]]}, {}),
        ({"forced_decoder_ids": [[1, None], [2, 5]]}, {}),
        ({"forced_decoder_ids": [[1, None], [2, 5]]}, {"language": "German", "task": "translate"}),
        ({"language": "de", "num_beams": 3, "begin_suppress_tokens": [0]}, {}),
    ]:
        save_whisper(**saved)
        model = hf.WhisperForConditionalGeneration.from_pretrained("whisper")
        features = hf.WhisperFeatureExtractor()(soundfile.read(path)[0], sampling_rate=16000, return_tensors="pt")
        (ids,) = model.generate(**features, **given, force_unique_generate_call=True)
        (ours,) = texts(tk.Transcriber("whisper", **given).transcribe(path))
        assert ours == word_tokenizer(SPECIAL).decode(ids.tolist()), (saved, given)
        heard.add(ours)
    assert len(heard) >= 4


@pytest.mark.parametrize(
    ("saved", "given", "cause"),
    [
        ({}, {"language": "Klingon"}, "knows no language"),
        ({}, {"task": "summarise"}, "transcribe or translate"),
        ({}, {"ctc_weight": 0.3}, "takes only beam"),
        ({"is_multilingual": False}, {"language": "de"}, "English only"),
        ({"no_repeat_ngram_size": 2}, {}, "no_repeat_ngram_size"),
    ],
)
def test_what_whisper_cannot_honour_is_refused(saved, given, cause):
    save_whisper(**saved)
    with pytest.raises(tk.Error, match=cause):
        tk.Transcriber("whisper", **given)


def text_model(kind):
    torch.manual_seed(0)
    ids = {"vocab_size": 40, "eos_token_id": 1, "pad_token_id": 0, "bos_token_id": None}
    if kind == "t5":
        return hf.T5ForConditionalGeneration(
            hf.T5Config(
                d_model=16,
                d_kv=8,
                d_ff=16,
                num_layers=1,
                num_heads=2,
                decoder_start_token_id=0,
                initializer_factor=3.0,
                **ids,
            )
        )
    if kind == "mamba":
        return hf.MambaForCausalLM(hf.MambaConfig(hidden_size=16, num_hidden_layers=1, initializer_range=0.7, **ids))
    return hf.LlamaForCausalLM(hf.LlamaConfig(**LAYERS, initializer_range=0.5, **ids))


@pytest.mark.parametrize("kind", ["t5", "llama", "mamba"])
def test_text_is_generated_and_scored_as_transformers_does(kind):
    model = text_model(kind).eval()
    model.save_pretrained("model")
    (tokenizer := word_tokenizer(["<pad>", "</s>"])).save("model/tokenizer.json")
    prompts, generator = ["w5 w9 w3 w30", "w7", "w11 w12"], tk.Generator("model")

    def log_probability(source, target):
        if kind == "t5":
            return -len(target) * model(torch.tensor([[*source, 1]]), labels=torch.tensor([target])).loss.item()
        labels = torch.tensor([[-100] * len(source) + target])
        return -len(target) * model(torch.tensor([source + target]), labels=labels).loss.item()

    greedy = generator.generate(prompts, beam_size=1, extra_length=6)
    beams = generator.generate(prompts, beam_size=3, alpha=0, extra_length=6, return_beams=True)
    for prompt, (best,), found in zip(prompts, greedy, beams, strict=True):
        source = tokenizer.encode(prompt).ids
        given = torch.tensor([[*source, 1] if kind == "t5" else source])
        theirs = model.generate(given, max_new_tokens=6)[0, 1 if kind == "t5" else len(source) :].tolist()
        assert best.tokens[:6] == [token for token in theirs if token != 1]
        for beam in found:
            assert beam.score == pytest.approx(
                log_probability(source, beam.tokens + ([] if beam.cut_off else [1])), abs=1e-3
            )
    (scored,) = generator.score("w4 w8", "w5 w6")
    assert scored["log_probability"] == pytest.approx(
        log_probability([5, 6], [4, 8, 1] if kind == "t5" else [4, 8]), abs=1e-3
    )
    live = tk.Generator(model, tokenizer=hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer))
    assert [one.text for (one,) in live.generate(prompts, beam_size=1, extra_length=6)] == [
        one.text for (one,) in greedy
    ]


def test_a_classifier():
    model = hf.BertForSequenceClassification(
        hf.BertConfig(vocab_size=40, **LAYERS, initializer_range=0.5, id2label={0: "no", 1: "yes"})
    ).eval()
    model.save_pretrained("model")
    word_tokenizer(["<pad>"]).save("model/tokenizer.json")
    for result, ids in zip(tk.Generator("model").classify(["w3 w4 w5", "w9"]), [[3, 4, 5], [9]], strict=True):
        assert result["probabilities"]["yes"] == pytest.approx(
            model(torch.tensor([ids])).logits.softmax(-1)[0, 1].item(), abs=1e-5
        )


@pytest.mark.parametrize("kind", ["lower", "phonemes", "languages", "space"])
def test_labels_are_joined_as_their_tokenizer_joins_them(kind):
    names = [
        "<pad>",
        "<unk>",
        "<s>",
        "</s>",
        "_" if kind == "space" else "|",
        "A",
        "TS"[: 2 if kind == "phonemes" else 1],
    ]
    ids = {name: i for i, name in enumerate(names)}
    Path("letters.json").write_text(json.dumps({"deu": {"x": 0}, "eng": ids} if kind == "languages" else ids))
    settings = {
        "lower": {"do_lower_case": True},
        "languages": {"target_lang": "eng"},
        "space": {"word_delimiter_token": "_"},
    }
    if kind == "phonemes":
        tokenizer = hf.Wav2Vec2PhonemeCTCTokenizer("letters.json", do_phonemize=False, word_delimiter_token="|")
    else:
        tokenizer = hf.Wav2Vec2CTCTokenizer("letters.json", **settings[kind])
    tokenizer.save_pretrained("saved")
    assert tk.Vocabulary("saved/vocab.json").decode([5, 6, 4, 6, 5]) == tokenizer.decode([5, 6, 4, 6, 5])


def test_a_tuned_prompt_is_put_before_the_text_once():
    settings = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
    model = peft.get_peft_model(text_model("llama"), settings).eval()
    generator = tk.Generator(
        model, tokenizer=hf.PreTrainedTokenizerFast(tokenizer_object=word_tokenizer(["<pad>", "</s>"]))
    )
    given = {"input_ids": torch.tensor([[5, 9]]), "attention_mask": torch.ones(1, 2)}
    theirs = model.generate(**given, max_new_tokens=6)[0, 2:].tolist()
    assert generator.generate("w5 w9", beam_size=1, extra_length=6)[0][0].tokens[:6] == [
        token for token in theirs if token != 1
    ]


def test_the_token_that_opens_a_target_is_scored():
    torch.manual_seed(0)
    sizes = {"d_model": 16, "encoder_layers": 1, "decoder_layers": 1, "encoder_ffn_dim": 8, "decoder_ffn_dim": 8}
    model = hf.BartForConditionalGeneration(hf.BartConfig(vocab_size=40, init_std=0.5, **sizes)).eval()
    model.save_pretrained("model")
    tokenizer = word_tokenizer(["<s>", "<pad>", "</s>", "deu"])
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A </s>", None, [("<s>", 0), ("</s>", 2)])
    tokenizer.save("model/tokenizer.json")
    for settings, opening in [({}, 0), ({"src_lang": "eng", "tgt_lang": "deu"}, 3)]:
        Path("model/tokenizer_config.json").write_text(json.dumps(settings))
        loss = model(torch.tensor([[0, 5, 2]]), labels=torch.tensor([[opening, 7, 8, 2]])).loss.item()
        assert tk.Generator("model").score("w7 w8", "w5")[0]["log_probability"] == pytest.approx(-4 * loss, abs=1e-3)
