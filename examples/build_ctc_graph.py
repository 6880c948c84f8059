"""Builds a CTC decoding graph from a lexicon and an ARPA file, with OpenFst's tools (Debian's libfst-tools).

Usage: python examples/build_ctc_graph.py LABELS LEXICON ARPA FOLDER

LEXICON has a word on each line, then the labels that spell it, with the space's label last if there is one.
FOLDER gets TLG.fst and words.txt.
"""

import gzip
import math
import subprocess
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import tensorkeep as tk

#: A line of OpenFst's text form: source, target, input, output and cost; or a final state and its cost.
Line = tuple[int | float, ...]


def grammar(arpa: Path, words: dict[str, int]) -> Iterator[Line]:
    """G: a state for each context. Backing off reads the word #0, so that it is not lost in determinising."""
    grams: dict[tuple[str, ...], tuple[float, float]] = {}
    order = 0
    with (gzip.open if arpa.suffix == ".gz" else open)(arpa, "rt") as file:
        for line in file:
            if line.startswith("\\"):
                order = int(line[1:].split("-")[0]) if "-grams" in line else 0
            elif order and (fields := line.split()):
                costs = [-math.log(10) * float(score) for score in (fields[0], *fields[order + 1 :], 0)]
                if all(word in words or word in ("<s>", "</s>") for word in fields[1 : order + 1]):
                    grams[tuple(fields[1 : order + 1])] = costs[0], costs[1]
    contexts = {context: state for state, context in enumerate(dict.fromkeys([("<s>",), (), *(g[:-1] for g in grams)]))}

    def state_after(gram: tuple[str, ...], cost: float) -> tuple[int, float]:
        while gram not in contexts:
            gram, cost = gram[1:], cost + grams.get(gram, (0, 0))[1]
        return contexts[gram], cost

    for context, state in contexts.items():
        if context:
            target, cost = state_after(context[1:], grams.get(context, (0, 0))[1])
            yield state, target, words["#0"], 0, cost
    for gram, (cost, _) in grams.items():
        if gram[-1] == "</s>":
            yield contexts[gram[:-1]], cost
        elif gram[-1] != "<s>":
            target, cost = state_after(gram, cost)
            yield contexts[gram[:-1]], target, words[gram[-1]], words[gram[-1]], cost


def lexicon(spellings: list[tuple[int, list[int]]], backoff: int, first_mark: int) -> Iterator[Line]:
    """L: labels to words. Each spelling ends in a mark that tells it from any other that starts the same."""
    yield 0, 0, first_mark, backoff
    yield (0,)
    seen, states = Counter[tuple[int, ...]](), 0
    for word, labels in spellings:
        seen[tuple(labels)] += 1
        source = 0
        for i, label in enumerate(labels):
            states += 1
            yield source, states, label, 0 if i else word
            source = states
        yield source, 0, first_mark + seen[tuple(labels)], 0


def topology(labels: Iterable[int], blank: int, space: int | None, marks: Iterable[int]) -> Iterator[Line]:
    """T: frames to labels. The state is the last frame's label, so a repeat is one label unless a blank parts it."""
    states = [0, *labels]
    for state in states:
        yield state, 0, blank, 0
        yield from ((state, label, label, 0 if label == state else label) for label in states[1:])
        yield from ((state, state, 0, mark) for mark in marks)
        yield (state,)
    if space:
        # A model may put spaces where the lexicon has none, or leave out the last.
        end = max(states) + 1
        yield 0, space, space, 0
        yield from ((state, end, 0, space) for state in states)
        yield from ((end, end, 0, mark) for mark in marks)
        yield (end,)


def tool(*command: str | Path, given: bytes = b"") -> bytes:
    return subprocess.run(command, input=given, stdout=subprocess.PIPE, check=True).stdout


def compiled(lines: Iterable[Line]) -> bytes:
    return tool("fstcompile", given="".join(" ".join(map(str, line)) + "\n" for line in lines).encode())


def main() -> None:
    labels_path, lexicon_path, arpa, folder = map(Path, sys.argv[1:])
    vocabulary = tk.Vocabulary(labels_path)
    # Input label i + 1 is column i of the scores.
    labels = {name: column + 1 for column, name in enumerate(vocabulary.labels)}
    blank = len(labels) + 1 if vocabulary.blank is None else vocabulary.blank + 1
    space = next((labels[name] for name in ("<space>", "|") if name in labels), None)
    entries = [line.split() for line in lexicon_path.read_text().splitlines() if line.strip()]
    words = {word: number for number, word in enumerate(dict.fromkeys(["<eps>", *(e[0] for e in entries), "#0"]))}
    spellings = [(words[word], [labels[label] for label in spelled]) for word, *spelled in entries]
    first_mark = len(labels) + 2
    marks = range(first_mark, first_mark + 1 + max(Counter(tuple(labels) for _, labels in spellings).values()))

    folder.mkdir(parents=True, exist_ok=True)
    graph = folder / "TLG.fst"
    graph.write_bytes(tool("fstarcsort", given=compiled(grammar(arpa, words))))
    joined = tool(
        "fstcompose",
        "-",
        graph,
        given=tool("fstarcsort", "--sort_type=olabel", given=compiled(lexicon(spellings, words["#0"], first_mark))),
    )
    graph.write_bytes(tool("fstarcsort", given=tool("fstminimize", given=tool("fstdeterminize", given=joined))))
    frames = compiled(topology([label for label in labels.values() if label != blank], blank, space, marks))
    graph.write_bytes(tool("fstcompose", "-", graph, given=tool("fstarcsort", "--sort_type=olabel", given=frames)))
    (folder / "words.txt").write_text("".join(f"{word} {number}\n" for word, number in words.items()))


if __name__ == "__main__":
    main()
