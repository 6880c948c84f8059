"""Search on its own, against published values and OpenFst."""

import gzip
import itertools
import json
import math
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import sentencepiece
from support import ROOT, cli, cli_json, refused

import tensorkeep as tk

ARPA = "\\data\\\nngram 1=5\n\n\\1-grams:\n-3 <unk>\n-9 <s>\n-1 </s>\n-0.5 {}\n-1 {}\n\\end\\\n"


@pytest.fixture
def speech(shared):
    return shared / "speech"


def spelled(labels, *frames):
    return 8.0 * np.eye(len(labels), dtype=np.float32)[[labels.index(label) for label in frames]]


def test_published_transcripts_and_scores(speech):
    def decoded(folder, name, *options):
        folder = speech / "emissions" / folder
        (best,) = cli_json("decode", folder / name, "--labels", folder / "labels.json", *options)["hypotheses"]
        return best["text"], pytest.approx(best["score"], abs=1e-3)

    said = "i have a good deal of will you remember and what i have set my mind upon no doubt i shall some day achieve"
    assert decoded("libri", "logits.json")[0] == said
    assert decoded("libri", "logits.json", "--beam", 100) == (said, -0.070363)
    assert decoded("libri", "logits.json", "--lm", speech / "lm/librispeech_pruned.arpa.gz")[0] == said
    assert decoded("ten_seconds", "logits.npy")[0] == "then seconds"
    assert decoded("ten_seconds", "logits.npy", "--beam", 16) == ("then seconds", -1.1843)
    Path("ten").write_text("ten seconds\n".replace(" ", "\n"))
    assert decoded("ten_seconds", "logits.npy", "--lexicon", "ten") == ("ten seconds", -4.324959)
    assert decoded("handwriting", "line.csv")[0] == "the fak friend of the fomly hae tC"
    assert decoded("handwriting", "line.csv", "--beam", 25)[0] == "the fak friend of the fomcly hae tC"
    assert decoded("handwriting", "word.csv")[0] == "aircrapt"
    Path("words").write_text("\n".join((speech / "emissions/handwriting/word_corpus.txt").read_text().split()))
    assert decoded("handwriting", "word.csv", "--lexicon", "words")[0] == "aircraft"
    large, small = (tk.LanguageModel(speech / f"lm/{name}.arpa.gz") for name in ("librispeech_pruned", "small_trigram"))
    scores = np.array(large.score("the cat sat on the mat")) / math.log(10)
    assert [*scores[:6], scores.sum()] == pytest.approx(
        [-1.05971, -4.19448, -3.33383, -2.76726, -1.16237, -4.64589, -19.5123], abs=1e-4
    )
    assert sum(small.score("the cat sat on the mat")) / math.log(10) == pytest.approx(-11.20915, abs=1e-4)


@pytest.mark.parametrize(
    "content",
    [
        "b 2\n<space> 0\n# a comment\na 1\n",
        "\ufeffMy tokens\r\n\r\n<space>\t0\r\na\t1\r\nb\t2\r\n",
        "token;id\n<space>;0\na;1\nb;2\n;\n",
        '"token","id"\n"<space>","0"\n"a","1"\n"b","2"\n',
        "  \n<space>\na\nb\n",
        "# DeepSpeech's alphabet\n \na\n\nb\n",
        '{"|": 0, "b": 2, "a": 1}',
        '[" ", "a", "b"]',
    ],
)
def test_labels_as_people_save_them(content):
    Path("labels").write_bytes(content.encode())
    vocabulary = tk.Vocabulary("labels")
    assert vocabulary.encode("AB  a") == [1, 2, 0, 1] and vocabulary.decode([0, 1, 2, 0, 0, 1]) == "ab a"
    with pytest.raises(tk.Error, match='cannot spell "c"'):
        vocabulary.encode("abc")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("the 5000000\nof 3000000\n", '"the" has the id 5000000, but there are only 2 labels'),
        ("id,token\n0,a\n1,b\n", "not all lines are a token and then its id"),
        ('{"a": 0, "b": "1"}', 'the id of "b" is "1"'),
    ],
)
def test_tables_that_are_no_labels(content, cause):
    Path("labels").write_text(content)
    with pytest.raises(tk.Error, match=cause):
        tk.Vocabulary("labels")


def test_quotation_marks_as_labels():
    for content, labels in [
        ("a\n''\nb\n", ["a", "''", "b"]),
        ("'a'\n''\n'b'\n", ["a", "", "b"]),
        ('a,0\n"""",1', ["a", '"']),
    ]:
        Path("labels").write_text(content)
        assert tk.Vocabulary("labels").labels == labels


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("quoted.csv", '"-1","5","0"\n"0","0","5.5"\n', "ab"),
        ("excel.csv", "Scores\n_;a;b\n\u22121;5;0\n0;0;5,5\n", "ab"),
        ("pandas.csv", ",0,1,2\n0,-1,5,0\n1,0,0,5.5\n", "ab"),
        ("no_index.csv", "0,1,2\n-1,5,0\n0,0,5.5\n", "ab"),
        ("numpy.txt", " -1  5  0\n  0  0  5.5\n", "ab"),
        ("batch.json", "[[[-1, 5, -Infinity], [0, 0, 5.5]]]", "ab"),
        ("first.csv", "n/a,5,0\n0,0,5\n", 'first.csv: line 1: "n/a" is not a number'),
        ("gap.csv", "0,5,0\n,0,5\n", 'gap.csv: line 2: "" is not a number'),
        ("null.json", "[[null, 5, 0], [0, 0, 5]]", "null.json: row 1"),
        ("nan.csv", "0,5,0\nnan,0,5\n", "nan.csv: row 2"),
    ],
)
def test_scores_as_people_save_them(name, content, expected):
    Path("labels").write_text("<blank>\na\nb\n")
    Path(name).write_text(content)
    if name in expected:
        assert expected in refused("decode", name, "--labels", "labels")
    else:
        assert cli("decode", name, "--labels", "labels").stdout == f"{expected}\n"


def test_a_phrase_that_repeats_itself_does_not_outscore_the_sentence():
    def step(prefixes):
        # After "a" or "b" the end is likely. Past that, "c" follows "c" for ever, which has the better mean.
        by_length = [[0.7, 0.3, 0, 0], [0, 0, 0.01, 0.99], [0, 0, 1, 0]]
        return np.array([by_length[min(len(prefix), 2)] for prefix in prefixes])

    (best,) = tk.Decoder([*"abc"], beam=2).decode_steps(step, 200)
    assert (best.text, best.cut_off) == ("a", False)


def test_pieces_and_other_vocabularies():
    text = ["the cat sat on the mat", "a dog sat on a log"] * 5
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(text), model_prefix="p", vocab_size=18, minloglevel=2
    )
    theirs = sentencepiece.SentencePieceProcessor("p.model")
    for ours in (tk.Vocabulary("p.model"), tk.Vocabulary("p.vocab")):
        assert ours.decode(theirs.encode(text[0])) == theirs.decode(ours.encode(text[0])) == text[0]
    assert (tk.Vocabulary("deepspeech").encode("z 'a"), tk.Vocabulary("deepspeech").blank) == ([26, 0, 27, 1], 28)
    assert tk.Vocabulary(["<unk>", "one", "two"]).encode("two onerous") == [2, 0]
    assert tk.Vocabulary(["<pad>_", "un", "do_", "it_"]).decode([1, 2, 3]) == "undo it"
    assert tk.Vocabulary(["你", "好"]).decode([0, 1]) == "你好"


def test_the_blank_is_never_guessed_and_other_widths_are_refused():
    labels = [*"abcdefghijklmnopqrstuvwxyz'", "|"]
    Path("labels").write_text("\n".join(labels))
    np.save("29.npy", np.eye(29)[[1, 28, 2]])
    np.save("31.npy", np.zeros((3, 31)))
    assert "--blank 28" in refused("decode", "29.npy", "--labels", "labels")
    assert [cli("decode", "29.npy", "--labels", "labels", "--blank", at).stdout for at in (-1, 0)] == ["bc\n", "a b\n"]
    assert "28 labels, but the scores are 31 wide" in refused("decode", "31.npy", "--labels", "labels", "--blank", 0)
    Path("numbered").write_text("".join(f"{label} {i}\n" for i, label in enumerate(labels)))
    assert "the last, 28, is the blank" in cli("decode", "29.npy", "--labels", "numbered").stderr
    np.save("nan.npy", np.full((3, 29), np.nan))
    assert "NaN" in refused("decode", "nan.npy", "--labels", "numbered")


def test_a_language_model_that_does_not_fit_is_reported():
    labels = ["", " ", "A", "B"]
    scores = spelled(labels, "A", "B", " ", "B")
    Path("cased").write_text(ARPA.format("ab", "b"))
    with pytest.warns(tk.TensorkeepWarning, match='2 of the language model.s 2 words are in another letter case.*"ab"'):
        found = tk.Decoder(labels, lm="cased", n_best=3).decode(scores)
    assert found[0].text == "AB B" and found[0].words == [("AB", 0, 2), ("B", 3, 4)] and len(found) == 3
    Path("other").write_text(ARPA.format("▁xy", "▁z"))
    with pytest.raises(tk.MismatchError, match=r"low coverage.*▁xy"):
        tk.Decoder(labels, lm="other").decode(scores)
    Path("short").write_text(ARPA.format("ab", "b")[:-12])
    with pytest.raises(tk.DamagedError, match="cut short"):
        tk.Decoder(labels, lm="short")


def openfst(*command, given):
    return subprocess.check_output(command, input=given if isinstance(given, bytes) else "\n".join(given).encode())


def random_graph(chance, kind):
    arcs = [
        f"{s} {chance.integers(5)} {label} {chance.integers(4)} {chance.random()}"
        for s in range(5)
        for label in (1, 2, 3, 0, 1)
    ]
    graph = openfst("fstarcsort", given=openfst("fstcompile", given=[*arcs, "2 0.5", "4"]))
    Path("graph.fst").write_bytes(graph)
    Path("graph.gz").write_bytes(gzip.compress(openfst("fstconvert", f"--fst_type={kind}", given=graph)))
    Path("words").write_text("<eps> 0\nw1 1\nw2 2\nw3 3\n")


def shortest_path(frames):
    """The cost and the words, through the graph, of frames that each map labels to costs."""
    arcs = [f"{t} {t + 1} {label + 1} {label + 1} {cost}" for t, frame in enumerate(frames) for label, cost in frame]
    joined = openfst("fstcompose", "-", "graph.fst", given=openfst("fstcompile", given=[*arcs, str(len(frames))]))
    lines = openfst("fstprint", given=openfst("fsttopsort", given=openfst("fstshortestpath", given=joined)))
    rows = [line.split() for line in lines.decode().splitlines()]
    cost = sum(float(row[-1]) for row in rows if len(row) in (2, 5)) if rows else math.inf
    return cost, " ".join(f"w{row[3]}" for row in rows if len(row) > 2 and row[3] != "0")


@pytest.mark.parametrize("seed", range(6))
def test_a_graph_search_finds_openfsts_shortest_path(seed):
    chance = np.random.default_rng(seed)
    random_graph(chance, ["vector", "const"][seed % 2])
    scores = np.log(chance.dirichlet([1, 1, 1], 9))
    (found,) = tk.Decoder(graph="graph.gz", words="words", beam=1000, acoustic_scale=0.8).decode(scores)
    cost, text = shortest_path([enumerate(-0.8 * frame) for frame in scores])
    assert (found.text, found.score) == (text, pytest.approx(-cost, abs=1e-3))


def test_a_graph_search_by_attention_equals_brute_force():
    def step(prefixes):
        return np.log([np.random.default_rng([7, *prefix]).dirichlet([1] * 4) for prefix in prefixes])

    random_graph(np.random.default_rng(0), "vector")
    costs = []
    for labels in itertools.chain(*(itertools.product(range(3), repeat=length) for length in range(3))):
        sound = sum(step([labels[:i]])[0, label] for i, label in enumerate([*labels, 3]))
        cost, text = shortest_path([[(label, 0)] for label in labels])
        costs.append(((cost - 2 * sound) / (len(labels) + 1), text))
    (found,) = tk.Decoder([*"abc"], graph="graph.fst", words="words", beam=1000, acoustic_scale=2).decode_steps(step, 3)
    assert (-found.score, found.text) == (pytest.approx(min(costs)[0], abs=1e-3), min(costs)[1])


def test_the_recipe_builds_a_graph_and_misfits_are_refused():
    labels = ["<blk>", "<space>", "a", "b"]
    Path("tokens").write_text("".join(f"{label} {i}\n" for i, label in enumerate(labels)))
    Path("lexicon").write_text("abb a b b <space>\nab a b <space>\n")
    Path("lm").write_text(ARPA.format("abb", "ab"))
    subprocess.run([sys.executable, ROOT / "examples/build_ctc_graph.py", "tokens", "lexicon", "lm", "."], check=True)
    scores = spelled(labels, "a", "b", "b", "<space>", "a", "b", "<blk>", "b")
    np.save("scores.npy", scores)
    graph = ["--graph", "TLG.fst", "--labels", "tokens", "--words"]
    assert cli("decode", "scores.npy", *graph, "words.txt").stdout == "ab abb\n"
    assert "table of tokens" in refused("decode", "scores.npy", *graph, "tokens")
    np.save("narrow.npy", scores[:, :3])
    assert "built for 4 tokens, but the scores are 3 wide" in refused(
        "decode", "narrow.npy", *graph[:2], "--words", "words.txt"
    )
    Path("cut.fst").write_bytes(Path("TLG.fst").read_bytes()[:-9])
    assert "cut.fst" in refused("decode", "scores.npy", "--graph", "cut.fst", "--words", "words.txt")


def test_athenas_graph_gives_its_words(speech):
    folder = speech / "fst/hkust"
    ids = {
        line.split()[0]: int(line.split()[1]) - 1
        for line in (folder / "graphemes_disambig.txt").read_text().splitlines()
    }
    labels = [name for name, number in ids.items() if number >= 0 and not name.startswith("#")]
    word = "作坊"
    said = [*(ids[letter] for letter in word), len(labels)]

    def step(prefixes):
        return [20.0 * (np.arange(len(labels) + 1) == said[min(len(prefix), 2)]) for prefix in prefixes]

    (found,) = tk.Decoder(labels, graph=folder / "LG.fst.gz", words=folder / "words.txt").decode_steps(step, 10)
    assert found.text.replace(" ", "") == word and not found.cut_off
    np.save("wide.npy", np.zeros((2, 5000)))
    assert json.loads(
        cli(
            "decode",
            "wide.npy",
            "--graph",
            speech / "fst/yesno/HCLG.fst",
            "--words",
            speech / "fst/yesno/words.txt",
            "--json",
        ).stdout
    )["hypotheses"]


def test_an_utterance_gives_the_same_alone_and_beside_a_long_one():
    short, long = (np.random.default_rng(frames).normal(0, 3, (frames, 4)) for frames in (5, 300))
    decoder = tk.Decoder(["", " ", "a", "b"], beam=8, n_best=4)
    assert decoder.decode_all([long, short]) == [decoder.decode(long), decoder.decode(short)]


@pytest.mark.parametrize("labels", [["", " ", "a", "b"], ["", "▁a", "▁ab", "b"]], ids=["letters", "pieces"])
@pytest.mark.parametrize("seed", range(6))
def test_hotwords_add_their_weight_to_the_best_sum_over_paths(labels, seed):
    scores = np.log(np.random.default_rng(seed).dirichlet([0.5] * 4, 6))
    sums = {}
    for path in itertools.product(range(4), repeat=len(scores)):
        tokens = tuple(label for label, _ in itertools.groupby(path) if label)
        sums[tokens] = np.logaddexp(
            sums.get(tokens, -np.inf), np.where(scores < -5, -np.inf, scores)[range(6), path].sum()
        )
    vocabulary = tk.Vocabulary(labels)
    ranked = [
        (
            total + 2.5 * sum(word in ("ab", "abb") for word in vocabulary.decode(tokens).split()),
            vocabulary.decode(tokens),
        )
        for tokens, total in sums.items()
    ]
    best = tk.Decoder(labels, hotwords=["AB abb"], hotword_weight=2.5, beam=2000).decode(scores)[0]
    assert (best.score, best.text) == (pytest.approx(max(ranked)[0], abs=1e-3), max(ranked)[1])


def test_a_hotword_is_favoured_from_its_first_letter_and_joins_the_other_words():
    labels = ["", " ", *"abc"]
    scores = spelled(labels, *"abab") / 2 + 3 * np.eye(5, dtype="f")[[4, 2, 4, 2]]
    Path("lm.arpa").write_text(ARPA.format("abab", "b"))
    Path("lexicon").write_text("abab\n")
    Path("hot").write_text("\ufeffCaca\r\n\r\n")
    for options in ({"beam": 1}, {"lm": "lm.arpa"}, {"lexicon": "lexicon"}):
        assert tk.Decoder(labels, **options).decode(scores)[0].text == "abab"
        assert tk.Decoder(labels, hotwords_file="hot", **options).decode(scores)[0].text == "caca"
    with pytest.raises(tk.Error, match='hotword "dab" cannot be spelled'):
        tk.Decoder(labels, hotwords="ab,dab").decode(scores)


def write_subwords(*more):
    names = ["<pad>_", "<EOS>_", ", _", "._", "the_", "cat_", "Hello_", *more, *"\\_u;0123456789 acth"]
    Path("vocab.subwords").write_text("".join(f"'{name}'\r\n" for name in names))
    return tk.Vocabulary("vocab.subwords")


def test_subwords_keep_spaces_and_escape_what_they_lack():
    vocabulary = write_subwords(*"Helo<>ESOpd,.")

    def pieces(text):
        return [vocabulary.labels[token] for token in vocabulary.encode(text)]

    assert pieces("Hello, the cat.") == ["Hello_", ", _", "the_", "cat_", "._"]
    assert pieces("cat  é_") == ["cat_", *"  _\\233;_\\u_"]
    chance = np.random.default_rng(0)
    for _ in range(300):
        text = "".join(chance.choice([*" \n\\_;u1é猫.,", "the", "<EOS>", "\u0301"], chance.integers(9)))
        assert vocabulary.decode([*vocabulary.encode(text), 1, 0]) == text


def test_labels_for_bytes_make_up_characters():
    vocabulary = tk.Vocabulary(["<blk>", "▁caf", "<0xC3>", "<0xA9>"])
    assert (vocabulary.decode([1, 2, 3]), vocabulary.decode([1, 2, 1])) == ("café", "caf caf")
