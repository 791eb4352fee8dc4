"""A small sequence-to-sequence model on fairseq-shaped samples. It learns to reverse digits.

The collate function sorts each batch by length, as fairseq's does, and the lengths stay on the
host for packing. The generated sequences still come back in input order.
"""

import argparse

import lightning as L
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_sequence
from torch.utils.data import DataLoader
from torchmetrics.classification import MulticlassAccuracy

from lightning_devmove import MulticlassTask, MultiTaskMixin, PredictionCollector

PAD, EOS, VOCABULARY, LONGEST = 10, 11, 12, 6


class Reverser(MultiTaskMixin, L.LightningModule):
    uid = "id"
    keep_on_host = ["id", "net_input.src_lengths"]

    def __init__(self, sentence_avg=False, width=96):
        super().__init__()
        self.save_hyperparameters()
        self.embed = nn.Embedding(VOCABULARY, width, padding_idx=PAD)
        self.encoder = nn.GRU(width, width, batch_first=True)
        self.decoder = nn.GRU(width, width, batch_first=True)
        self.project = nn.Linear(width, VOCABULARY)

    def configure_tasks(self):
        return [
            MulticlassTask(
                "target",
                ignore_index=PAD,
                average_over="rows" if self.hparams.sentence_avg else "labels",
                metrics={"accuracy": MulticlassAccuracy(VOCABULARY, average="micro")},
            )
        ]

    def encode(self, src_tokens, src_lengths, **_):
        return self.encoder(pack_padded_sequence(self.embed(src_tokens), src_lengths, True))[1]

    def forward(self, sample):
        net_input = sample["net_input"]
        states, _ = self.decoder(
            self.embed(net_input["prev_output_tokens"]), self.encode(**net_input)
        )
        return self.project(self.active["target"].select(states))  # no logits for padding

    def predict_step(self, sample):
        state = self.encode(**sample["net_input"])
        tokens = [torch.full((state.shape[1], 1), EOS, device=self.device)]
        for _ in range(LONGEST):
            output, state = self.decoder(self.embed(tokens[-1]), state)
            tokens.append(self.project(output).argmax(-1))
        rows = torch.cat([*tokens[1:], tokens[0]], dim=1).tolist()
        return {"generated": [row[: row.index(EOS)] for row in rows]}

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.004)


def make_sources(count):
    return [torch.randint(10, (length,)) for length in torch.randint(1, LONGEST + 1, (count,))]


def collate(rows):
    ids, sources = zip(*sorted(rows, key=lambda row: -len(row[1])))
    end = torch.tensor([EOS])

    def padded(sequences):
        return pad_sequence(list(sequences), batch_first=True, padding_value=PAD)

    return {
        "id": torch.tensor(ids),
        "ntokens": sum(len(source) + 1 for source in sources),
        "net_input": {
            "src_tokens": padded(sources),
            "src_lengths": torch.tensor([len(source) for source in sources]),
            "prev_output_tokens": padded(torch.cat([end, source.flip(0)]) for source in sources),
        },
        "target": padded(torch.cat([source.flip(0), end]) for source in sources),
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sentence-avg", action="store_true", help="divide the loss by sentences")
    parser.add_argument("--rows", type=int, default=30_000)
    options = parser.parse_args(argv)
    L.seed_everything(0)
    train, test = make_sources(options.rows), make_sources(200)
    train_loader, test_loader = (
        DataLoader(list(enumerate(sources)), batch_size=64, collate_fn=collate)
        for sources in (train, test)
    )
    model, collector = (
        Reverser(options.sentence_avg),
        PredictionCollector(keep="generated", order="uid"),
    )
    trainer = L.Trainer(
        max_epochs=1, devices=1, callbacks=[collector], logger=False, enable_checkpointing=False
    )
    trainer.fit(model, train_loader)
    trainer.predict(model, test_loader)

    generated = collector.results["generated"].values
    for source, output in zip(test[:5], generated):
        print(source.tolist(), "->", output.tolist())
    right = sum(
        output.tolist() == source.flip(0).tolist() for source, output in zip(test, generated)
    )
    print(f"{right} of {len(test)} reversed exactly")


if __name__ == "__main__":
    main()
