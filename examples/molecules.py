"""What the chemistry examples share: a CSV of SMILES and labels, as fingerprints."""

import csv
from collections import Counter

import numpy as np
import pandas as pd
import torch
from rdkit import Chem, rdBase
from rdkit.Chem import rdFingerprintGenerator

BITS = 1024
# The labels are the work of the Tox21 programme (NIH, EPA and FDA), as packaged by MoleculeNet.
TOX21_URL = "https://deepchemdata.s3-us-west-1.amazonaws.com/datasets/tox21.csv.gz"
ASSAYS = [
    *("NR-AR", "NR-AR-LBD", "NR-AhR", "NR-Aromatase", "NR-ER", "NR-ER-LBD", "NR-PPAR-gamma"),
    *("SR-ARE", "SR-ATAD5", "SR-HSE", "SR-MMP", "SR-p53"),
]


def read_molecules(source, columns):
    """Morgan fingerprints `[rows, BITS]` and labels `[rows, columns]`, NaN where a cell is empty.

    `source` is a path or a URL. Rows whose SMILES RDKit cannot parse are left out, and counted.
    """
    table = read_columns(source, ["smiles", *columns])
    if table.empty:
        raise ValueError(f"{source} must hold at least one molecule. Found only a header.")
    labels = table[columns].apply(pd.to_numeric, errors="coerce")
    for row, column in np.argwhere((~np.isfinite(labels) & table[columns].notna()).to_numpy())[:1]:
        raise ValueError(
            f"{source}, row {table.index[row] + 1}: {columns[column]!r} must be a number or empty. "
            f"Found {table[columns].iat[row, column]!r}."
        )
    with rdBase.BlockLogs():
        molecules = [Chem.MolFromSmiles(text) for text in table["smiles"].fillna("?")]
    kept = [row for row, molecule in enumerate(molecules) if molecule is not None]
    print(f"Read {len(kept)} molecules; left out {len(table) - len(kept)} without a valid SMILES.")
    if not kept:
        raise ValueError(f"{source} must hold at least one valid SMILES. Found none.")
    morgan = rdFingerprintGenerator.GetMorganGenerator(radius=2, fpSize=BITS)
    bits = np.stack([morgan.GetFingerprintAsNumPy(molecules[row]) for row in kept])
    return torch.tensor(bits, dtype=torch.float32), torch.tensor(labels.to_numpy("float32")[kept])


def read_columns(source, columns):
    """The columns as text. Their names match whatever their case."""
    # With a header, pandas would take a row's surplus cell for an index and shift the others.
    as_text = {"header": None, "dtype": str, "skipinitialspace": True, "encoding": "utf-8-sig"}
    try:
        cells = pd.read_csv(source, sep=None, engine="python", **as_text)
    except (csv.Error, pd.errors.ParserError) as error:
        raise ValueError(f"{source} must be a table with a header line first. {error}.") from None
    header = [str(name).strip().lower() for name in cells.iloc[0]]
    counts = Counter(header)
    for name in columns:
        if counts[name.lower()] != 1:
            raise ValueError(
                f"The first line of {source} must name the column {name!r} once. "
                f"Found {cells.iloc[0].tolist()}."
            )
    table = cells.iloc[1:, [header.index(name.lower()) for name in columns]]
    return table.set_axis(columns, axis=1).dropna(how="all")


def split(count):
    """The row numbers of the training, validation and test sets: 80, 10 and 10 percent."""
    rows = np.random.RandomState(0).permutation(count)
    return [part.tolist() for part in np.split(rows, [count * 8 // 10, count * 9 // 10])]
