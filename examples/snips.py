"""Intents and slots on Snips, with one pretrained encoder and half of the slot labels withheld.

    python examples/snips.py path/to/snips

The folder holds train/, dev/ and test/, each with seq.in (words), seq.out (a tag for each word) and
label (intents), as in github.com/monologg/JointBERT. The data are by Snips (Coucke et al., 2018).
The epoch with the best span F1 is kept, and its test predictions are written with tag names.
"""

import argparse
import json
import random
from functools import partial
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy
from transformers import AutoModel, AutoTokenizer

from lightning_devmove import (
    MulticlassTask,
    MultiTaskMixin,
    PredictionCollector,
    RowTask,
    TaskCollator,
)


class IntentsAndSlots(MultiTaskMixin, L.LightningModule):
    def __init__(self, encoder, intents, tags):
        super().__init__()
        self.intents, self.tags = intents, tags
        self.encoder = AutoModel.from_pretrained(encoder).train()
        self.intent = nn.Linear(self.encoder.config.hidden_size, len(intents))
        self.slots = nn.Linear(self.encoder.config.hidden_size, len(tags))

    def configure_tasks(self):
        accuracy = MulticlassAccuracy(len(self.intents), average="micro")
        return [
            MulticlassTask("intent", classes=self.intents, metrics={"accuracy": accuracy}),
            # A span reaches over several words, so its metric needs whole sentences.
            RowTask(
                "slots",
                loss=sentence_loss,
                average_over="labels",
                decode=self.tags_of_words,
                extras={"starts_word": "starts_word"},
                gold="tags",
                metrics={"span_f1": span_f1},
            ),
        ]

    def tags_of_words(self, logits, starts_word):
        rows = zip(logits.argmax(-1).cpu(), starts_word.cpu())
        return [[self.tags[tag] for tag in guess[starts].tolist()] for guess, starts in rows]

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


def sentence_loss(logits, tags, is_tagged):
    losses = nn.functional.cross_entropy(logits.transpose(1, 2), tags, reduction="none")
    return (losses * is_tagged).sum(1)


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


def encode(sentence, tokenizer, tags):
    """A BatchEncoding in which a word's tag is on its first piece, and the others are ignored."""
    words, word_tags, intent = sentence
    row = tokenizer(words, is_split_into_words=True, return_token_type_ids=False)
    owners = row.word_ids()
    starts = [word not in (None, previous) for previous, word in zip([None, *owners], owners)]
    piece_tags = [word_tags[word] if is_first else None for word, is_first in zip(owners, starts)]
    row["slots"] = [-100 if tag is None else tags.index(tag) for tag in piece_tags]
    row["tags"] = [tag for tag in piece_tags if tag is not None]
    row["starts_word"], row["intent"] = starts, intent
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


def span_f1(golds, guesses):
    hits = total = 0
    for wanted, found in zip(map(spans, golds), map(spans, guesses)):
        hits, total = hits + len(wanted & found), total + len(wanted) + len(found)
    return 2 * hits / max(total, 1)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--encoder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--output", type=Path, default=Path("lightning_logs/snips"))
    options = parser.parse_args(arguments)

    L.seed_everything(0)
    parts = [read_sentences(options.folder / name) for name in ("train", "dev", "test")]
    intents = sorted({intent for part in parts for _, _, intent in part})
    tags = sorted({tag for part in parts for _, word_tags, _ in part for tag in word_tags})
    tokenizer = AutoTokenizer.from_pretrained(options.encoder)
    train, dev, test = ([encode(sentence, tokenizer, tags) for sentence in part] for part in parts)
    for row in random.sample(train, len(train) // 2):
        del row["slots"], row["tags"]

    model = IntentsAndSlots(options.encoder, intents, tags)
    collate = TaskCollator(model.configure_tasks(), pad={"input_ids": tokenizer.pad_token_id})
    loader = partial(DataLoader, batch_size=32, collate_fn=collate)
    best = ModelCheckpoint(options.output, monitor="val/slots/span_f1", mode="max")
    collector = PredictionCollector()
    trainer = L.Trainer(
        max_epochs=options.epochs, devices=1, logger=False, callbacks=[best, collector]
    )
    trainer.fit(model, loader(train, shuffle=True), loader(dev))
    scores = trainer.test(model, loader(test), ckpt_path="best", verbose=False)[0]

    guesses = zip(parts[2], collector.results["intent"].preds, collector.results["slots"].preds)
    with open(options.output / "test.jsonl", "w", encoding="utf-8") as file:
        for (words, _, _), intent, word_tags in guesses:
            print(json.dumps({"words": words, "intent": intent, "tags": word_tags}), file=file)
    print(f"\nLast training epoch\n{model.task_scores['train']}\n")
    print(f"Best span F1 on dev: {best.best_model_score:.4f}")
    print(f"Intent accuracy: {scores['test/intent/accuracy']:.4f}")
    print(f"Span F1: {scores['test/slots/span_f1']:.4f}")
    print(f"Predictions: {file.name}")


if __name__ == "__main__":
    main()
