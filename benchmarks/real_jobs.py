"""Ordinary LightningModules on real data, with real work in their loaders' workers."""

from functools import partial
from pathlib import Path

import lightning as L
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset


class Trained(L.LightningModule):
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), fused=True)


class BagOfWords(Trained):
    def __init__(self, words, intents):
        super().__init__()
        self.embedding, self.head = nn.Embedding(words, 16), nn.Linear(16, intents)

    def training_step(self, batch):
        words = self.embedding(batch["input_ids"]) * batch["attention_mask"].unsqueeze(-1)
        return F.cross_entropy(self.head(words.sum(1)), batch["labels"])


def tokenise(tokenizer, rows):
    sentences, intents = zip(*rows)
    batch = tokenizer(list(sentences), padding=True, return_tensors="pt")
    batch["labels"] = torch.tensor(intents)
    return batch


def snips(folder):
    """A function that makes the model, and the loader."""
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("google-bert/bert-base-uncased")
    sentences, names = (
        Path(folder, "train", name).read_text(encoding="utf-8").splitlines()
        for name in ("seq.in", "label")
    )
    intents = sorted(set(names))
    rows = [(sentence, intents.index(name)) for sentence, name in zip(sentences, names)]
    loader = DataLoader(rows, 32, num_workers=1, collate_fn=partial(tokenise, tokenizer))
    return partial(BagOfWords, len(tokenizer), len(intents)), loader


class Molecules(Dataset):
    def __init__(self, smiles, labels):
        self.smiles, self.labels = smiles, labels

    def __len__(self):
        return len(self.smiles)

    def __getitem__(self, index):
        from rdkit import Chem
        from torch_geometric.data import Data

        molecule = Chem.MolFromSmiles(self.smiles[index], sanitize=False)
        atoms = torch.tensor([atom.GetAtomicNum() for atom in molecule.GetAtoms()])
        bonds = torch.from_numpy(Chem.GetAdjacencyMatrix(molecule)).nonzero().T
        return Data(x=atoms, edge_index=bonds, y=self.labels[index : index + 1])


class GraphNet(Trained):
    def __init__(self, assays):
        from torch_geometric.nn import GCNConv, MeanAggregation

        super().__init__()
        self.embedding, self.head = nn.Embedding(120, 32), nn.Linear(32, assays)
        self.layers = nn.ModuleList(GCNConv(32, 32) for _ in range(2))
        self.pool = MeanAggregation()

    def training_step(self, batch):
        atoms = self.embedding(batch.x)
        for layer in self.layers:
            atoms = layer(atoms, batch.edge_index).relu()
        logits, known = self.head(self.pool(atoms, batch.batch)), ~batch.y.isnan()
        return F.binary_cross_entropy_with_logits(logits[known], batch.y[known])


def tox21(path):
    """A function that makes the model, and the loader."""
    import pandas as pd
    from torch_geometric.loader import DataLoader as GraphLoader

    table = pd.read_csv(path)
    labels = torch.tensor(table.select_dtypes("number").to_numpy(), dtype=torch.float32)
    loader = GraphLoader(Molecules(table["smiles"].tolist(), labels), 32, num_workers=1)
    return partial(GraphNet, labels.shape[1]), loader
