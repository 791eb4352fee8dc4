"""The examples that read data sets, on tiny files made here."""

import gzip
import importlib
import json
import random
import re

import pytest
import torch

from tests.helpers import DATA, ROOT, needs_data

# Small test sets leave some assay with one class.
pytestmark = pytest.mark.filterwarnings("ignore:.*(undefined|could not be computed)")


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    return importlib.import_module


def write_molecules(path, columns, draw_label):
    generator = random.Random(0)
    lines = [",".join(["smiles", *columns])]
    for _ in range(150):
        smiles = "".join(generator.choices("CCNO", k=generator.randint(3, 9)))
        labels = [str(draw_label(generator)) * (generator.random() < 0.9) for _ in columns]
        lines.append(",".join([smiles, *labels]))
    text = "\n".join(lines).encode()
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    return path


@pytest.fixture
def tox21_file(example, tmp_path):
    assays = example("molecules").ASSAYS
    return write_molecules(tmp_path / "tox21.csv.gz", assays, lambda r: r.randint(0, 1))


def figures(output, start):
    (line,) = (line for line in output.splitlines() if line.startswith(start))
    return [float(number) for number in re.findall(r"-?\d+\.\d+", line)]


def test_tox21_reads_a_path_or_its_default_address(example, tox21_file, monkeypatch, capsys):
    tox21 = example("tox21")
    tox21.main([str(tox21_file), "--epochs=1"])
    ours, reference = figures(capsys.readouterr().out, "Mean test AUROC")
    assert ours == pytest.approx(reference, abs=2e-6)
    monkeypatch.setattr(tox21, "TOX21_URL", tox21_file.as_uri())
    tox21.main(["--epochs=1"])
    assert figures(capsys.readouterr().out, "Mean test AUROC") == [ours, reference]


@needs_data
def test_tox21_reaches_its_score(example, capsys):
    example("tox21").main([str(DATA / "tox21.csv.gz")])
    ours, reference = figures(capsys.readouterr().out, "Mean test AUROC")
    assert ours >= 0.77
    assert ours == pytest.approx(reference, abs=2e-6)


def test_tox21_and_adme(example, tox21_file, tmp_path, capsys):
    both = example("tox21_adme")
    adme = write_molecules(tmp_path / "adme.csv", both.ENDPOINTS.values(), lambda r: r.gauss(5, 2))
    both.main([str(tox21_file), str(adme), "--epochs=1"])
    output = capsys.readouterr().out
    assert len(figures(output, "Tox21, mean")) == len(figures(output, "ADME, mean")) == 1


@pytest.mark.parametrize("separator", [b",", b";", b"\t"])
def test_molecules_are_read_as_spreadsheets_save_them(example, tmp_path, capsys, separator):
    path = tmp_path / "saved.csv"
    text = b"\xef\xbb\xbfb, SMILES ,A\r\n1, CCO,\r\n,,\r\n0,C(C,1\r\nNA,CN,0.5\r\n"
    path.write_bytes(text.replace(b",", separator))
    bits, labels = example("molecules").read_molecules(path, ["a", "b"])
    assert bits.shape == (2, 1024) and not torch.equal(*bits)
    assert labels.nan_to_num(-1).tolist() == [[-1, 1], [0.5, -1]]
    assert "left out 1 " in capsys.readouterr().out


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("name;a\nC;1", "first line.*'smiles'"),
        ("smiles,a\n", "only a header"),
        ("", "must be a table"),
        ("smiles,a,a\nC,1,0", "'a' once"),
        ('smiles,a\nC,1\nN,"0,5"', "row 3: 'a'.*'0,5'"),
        ("smiles,a\nC,inf", "row 2: 'a'.*'inf'"),
        ("smiles,a\nC,1,0", "Expected 2 fields"),
        ("smiles,a\nC(,1", "valid SMILES"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(example, tmp_path, text, message):
    (tmp_path / "bad.csv").write_text(text)
    with pytest.raises(ValueError, match=message):
        example("molecules").read_molecules(tmp_path / "bad.csv", ["a"])


SENTENCES = [
    (["play", "the", "beatles"], ["O", "B-artist", "I-artist"], "Play"),
    (["book", "rome"], ["O", "B-city"], "Book"),
]


def write_sentences(folder, sentences):
    folder.mkdir(parents=True)
    for name, part in zip(("seq.in", "seq.out", "label"), zip(*sentences)):
        lines = [line if isinstance(line, str) else " ".join(line) for line in part]
        (folder / name).write_text("\n".join(lines) + "\n")


@pytest.fixture
def tokenizer():
    from transformers import BertTokenizer

    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "play", "the", "beat", "##les", "book"]
    return BertTokenizer(vocab={piece: number for number, piece in enumerate([*pieces, "rome"])})


def test_snips_learns_a_toy_language(example, tokenizer, tmp_path, capsys):
    from transformers import BertConfig, BertModel

    sizes = {"hidden_size": 64, "intermediate_size": 16, "num_attention_heads": 2}
    config = BertConfig(vocab_size=11, num_hidden_layers=1, initializer_range=0.2, **sizes)
    BertModel(config).save_pretrained("encoder")
    tokenizer.save_pretrained("encoder")
    write_sentences(tmp_path / "snips" / "train", SENTENCES * 160)
    for part in ("dev", "test"):
        write_sentences(tmp_path / "snips" / part, SENTENCES)
    example("snips").main(["snips", "--encoder=encoder", "--epochs=4", "--output=out"])
    output = capsys.readouterr().out
    assert figures(output, "Intent accuracy") == figures(output, "Span F1") == [1]
    written = map(json.loads, (tmp_path / "out" / "test.jsonl").read_text().splitlines())
    assert [(row["words"], row["tags"], row["intent"]) for row in written] == SENTENCES
    assert len([*(tmp_path / "out").glob("*.ckpt")]) == 1


def test_only_a_words_first_piece_has_its_tag(example, tokenizer):
    row = example("snips").encode(SENTENCES[0], tokenizer, ["O", "B-artist", "I-artist"])
    assert row["slots"] == [-100, 0, 1, 2, -100, -100]


def test_span_f1_counts_whole_spans(example):
    gold, guess = ["B-a", "I-a", "O", "B-a", "B-a"], ["B-a", "I-a", "I-b", "B-a", "I-a"]
    # Three spans are wanted and three are found, of which the first alone is right.
    assert example("snips").span_f1([gold], [guess]) == pytest.approx(1 / 3)


def test_sentences_whose_tags_do_not_fit_are_refused(example, tmp_path):
    write_sentences(tmp_path / "bad", [SENTENCES[0], (["book", "rome"], ["O"], "Book")])
    with pytest.raises(ValueError, match=r"line 2.*2 words, 1 tags"):
        example("snips").read_sentences(tmp_path / "bad")
