"""A long document is tokenized in short pieces, whatever its gaps, and gets the ids of the whole."""

import random

import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers, trainers

from titanlite.data import load_tokenizer, packing

RNG = random.Random(0)
PARAGRAPHS = ["".join(RNG.choices("天地玄黄宇宙洪荒日月盈昃", k=50)) + "。" for _ in range(200)]
TEXTS = {
    "indented": "\n\u3000\u3000".join(PARAGRAPHS),
    "one line": "".join(PARAGRAPHS),
    "tabs": "\t\t".join(PARAGRAPHS),
    "dna": "".join(RNG.choices("ACGT", k=10_000)),
    "digits": "x" + "".join(RNG.choices("0123456789", k=10_000)),
    "words": " ".join("".join(RNG.choices("abc.", k=RNG.randrange(9))) for _ in range(2000)),
}
RUNS = "x".join(
    unit * RNG.randrange(700, 1500) for unit in ["a", "ab", "-", " ", "\n", "7", "abc"] * 2
)


@pytest.fixture(scope="module", params=["byte level", "digits in threes", "a space in front"])
def library(request, tmp_path_factory):
    made, byte_level = tokenizers.Tokenizer(models.BPE()), pre_tokenizers.ByteLevel
    if request.param == "a space in front":  # as Llama 2's is
        made.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    elif request.param == "byte level":
        made.pre_tokenizer = byte_level(add_prefix_space=False)
    else:
        threes = pre_tokenizers.Split(tokenizers.Regex(r"\p{N}{1,3}"), "isolated")
        made.pre_tokenizer = pre_tokenizers.Sequence([threes, byte_level(add_prefix_space=False)])
    options = {
        "special_tokens": ["</s>"],
        "initial_alphabet": byte_level.alphabet(),
        "max_token_length": 16,
    }
    lines = [
        text[at : at + 99] for text in [*TEXTS.values(), RUNS] for at in range(0, len(text), 297)
    ]
    made.train_from_iterator(
        lines, trainers.BpeTrainer(vocab_size=700, show_progress=False, **options)
    )
    made.save(str(path := tmp_path_factory.mktemp("bpe") / "tokenizer.json"))
    return made, load_tokenizer(str(path))


def test_any_text_is_cut_into_short_pieces_that_change_no_id(library, monkeypatch):
    made, ours = library
    monkeypatch.setenv("TOKENIZERS_PARALLELISM", "false")  # threads only slow such small calls
    monkeypatch.setattr(packing, "PIECE_CHARS", 700)
    for name, text in {**TEXTS, "runs": RUNS}.items():
        assert packing.pack(ours, [text]).tolist() == [*made.encode(text).ids, ours.eos_id], name
        longest = max(len(piece.text) for piece in packing._pieces(ours, text))
        assert longest < (6000 if name == "runs" else 2200), name
