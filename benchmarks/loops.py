"""Collecting many rows, and importing: python -m benchmarks.loops"""

import compileall
import multiprocessing
import resource
import subprocess
import sys
import tempfile
import time

import lightning as L
import torch

import lightning_devmove
from lightning_devmove import BinaryTask, MultiTaskMixin, PredictionCollector

from .tasks import Plain, holey
from .timing import QUIET, print_table, show_time, start

BATCH = 1024


class Unscored(MultiTaskMixin, Plain):
    def configure_tasks(self):
        return [BinaryTask("y", columns=range(12))]


def collect(stage, rows, on_disk):
    batch = {"x": torch.rand(BATCH, 16), "y": holey(BATCH, 12, 0.17)}
    options = {"verbose": False} if stage == "test" else {"return_predictions": False}
    with tempfile.TemporaryDirectory() as folder:
        collector = PredictionCollector(folder if on_disk else None)
        run = getattr(L.Trainer(**QUIET, accelerator="cpu", callbacks=[collector]), stage)
        run(Unscored(16, 16, 12), iter([batch] * 2), **options)
        before, began = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
        run(Unscored(16, 16, 12), (batch for _ in range(rows // BATCH)), **options)
        seconds = time.perf_counter() - began
        return seconds, (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def collecting():
    rows = []
    for stage in ("test", "predict"):
        for on_disk in (False, True):
            rows.append([stage, "Parquet" if on_disk else "memory"])
            for count in (1_000_000, 10_000_000):
                with multiprocessing.get_context("fork").Pool(1) as pool:  # for its own peak memory
                    seconds, memory = pool.apply(collect, (stage, count, on_disk))
                rows[-1].append(f"{show_time(seconds)}, +{memory:.0f} MiB")
    print_table(
        "PredictionCollector, 12 columns",
        ["Loop", "Kept in", "1 million rows", "10 million rows"],
        rows,
    )


def importing():
    compileall.compile_dir(lightning_devmove.__path__[0], quiet=1)  # as pip does on installing
    code = "import time, lightning; began = time.perf_counter(); import lightning_devmove; "
    code += "print(time.perf_counter() - began)"
    seconds = sorted(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5))
    print(f"\nImporting the package after Lightning: {show_time(seconds[2])}")


if __name__ == "__main__":
    start()
    collecting()
    importing()
