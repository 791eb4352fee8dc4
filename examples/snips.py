"""Intents and slots on Snips, with one pretrained encoder and half of the slot labels withheld.

    python examples/snips.py path/to/snips

The folder holds train/ and test/, each with seq.in (words), seq.out (a tag for each word) and
label (intents), as in github.com/monologg/JointBERT. The data are by Snips (Coucke et al., 2018).
"""

import argparse
import random
from pathlib import Path

import lightning as L
import torch
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy
from transformers import AutoModel, AutoTokenizer

from lightning_devmove import MulticlassTask, MultiTaskMixin, TaskCollator


class IntentsAndSlots(MultiTaskMixin, L.LightningModule):
    def __init__(self, encoder, intent_count, tag_count):
        super().__init__()
        self.encoder = AutoModel.from_pretrained(encoder).train()
        self.intent = nn.Linear(self.encoder.config.hidden_size, intent_count)
        self.slots = nn.Linear(self.encoder.config.hidden_size, tag_count)

    def configure_tasks(self):
        accuracy = MulticlassAccuracy(self.intent.out_features, average="micro")
        return [MulticlassTask("intent", metrics={"accuracy": accuracy}), MulticlassTask("slots")]

    def forward(self, batch):
        states = self.encoder(batch.input_ids, batch.attention_mask).last_hidden_state
        return {"intent": self.intent(states[:, 0]), "slots": self.slots(states)}

    def configure_optimizers(self):
        heads = [*self.intent.parameters(), *self.slots.parameters()]
        groups = [{"params": self.encoder.parameters()}, {"params": heads}]
        optimizer = torch.optim.AdamW(groups, fused=True)
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [2e-4, 5e-3], total_steps=steps)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def read_sentences(folder):
    """The words, tags and intent of each sentence."""
    files = [folder / name for name in ("seq.in", "seq.out", "label")]
    lines = [file.read_text(encoding="utf-8-sig").rstrip().split("\n") for file in files]
    if len(set(counts := [len(found) for found in lines])) > 1:
        raise ValueError(f"{folder}: the three files must have as many lines. Found {counts}.")
    sentences = []
    for number, (words, tags, intent) in enumerate(zip(*lines), start=1):
        words, tags, intent = words.split(), tags.split(), intent.strip()
        if len(words) != len(tags) or bool(words) != bool(intent):
            raise ValueError(
                f"{folder}, line {number}: a sentence needs an intent and a tag for each word. "
                f"Found {len(words)} words, {len(tags)} tags and the intent {intent!r}."
            )
        if words:
            sentences.append((words, tags, intent))
    return sentences


def encode(sentence, tokenizer, intents, tags):
    """A BatchEncoding in which a word's tag is on its first piece, and the others are ignored."""
    words, word_tags, intent = sentence
    row = tokenizer(words, is_split_into_words=True, return_token_type_ids=False)
    owners = row.word_ids()
    row["slots"] = [
        -100 if word is None or word == previous else tags.index(word_tags[word])
        for previous, word in zip([None, *owners], owners)
    ]
    row["intent"] = intents.index(intent)
    return row


def spans(tags):
    """(kind, first word, last word) of each slot. As in CoNLL's scorer, a stray I- opens one."""
    found = []
    for position, tag in enumerate(tags):
        kind = tag[2:]
        if tag.startswith("I-") and found and found[-1][::2] == (kind, position - 1):
            found[-1] = (kind, found[-1][1], position)
        elif tag != "O":
            found.append((kind, position, position))
    return set(found)


def span_f1(rows, outputs, tags):
    hits = total = 0
    guesses = [guess for output in outputs for guess in output["slots"].argmax(-1).tolist()]
    for row, guess in zip(rows, guesses):
        pairs = [(tags[a], tags[b]) for a, b in zip(row["slots"], guess) if a != -100]
        wanted, found = spans([a for a, _ in pairs]), spans([b for _, b in pairs])
        hits, total = hits + len(wanted & found), total + len(wanted) + len(found)
    return 2 * hits / max(total, 1)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=1)
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    train, test = read_sentences(options.folder / "train"), read_sentences(options.folder / "test")
    intents = sorted({intent for _, _, intent in train + test})
    tags = sorted({tag for _, word_tags, _ in train + test for tag in word_tags})
    tokenizer = AutoTokenizer.from_pretrained(options.encoder)
    train, test = ([encode(s, tokenizer, intents, tags) for s in part] for part in (train, test))
    for row in random.sample(train, len(train) // 2):
        del row["slots"]

    model = IntentsAndSlots(options.encoder, len(intents), len(tags))
    collate = TaskCollator(model.configure_tasks(), pad={"input_ids": tokenizer.pad_token_id})
    test_loader = DataLoader(test, batch_size=64, collate_fn=collate)
    trainer = L.Trainer(
        max_epochs=options.epochs, devices=1, logger=False, enable_checkpointing=False
    )
    trainer.fit(model, DataLoader(train, batch_size=32, shuffle=True, collate_fn=collate))
    scores = trainer.test(model, test_loader, verbose=False)[0]
    print(f"\nLast training epoch\n{model.task_scores['train']}\n")
    print(f"Intent accuracy: {scores['test/intent/accuracy']:.4f}")
    print(f"Span F1: {span_f1(test, trainer.predict(model, test_loader), tags):.4f}")


if __name__ == "__main__":
    main()
