"""Running a function in several real processes that form one gloo job."""

import multiprocessing
import os
import socket
import tempfile
import time
import traceback
from pathlib import Path

import torch

# Importing Lightning takes seconds, so each rank is forked from a server that has done it once.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["lightning_devmove", "torch._dynamo"])


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def run_ranks(count, function, *args, timeout=120, may_fail=False):
    """Each rank's result of `function(*args)`, which makes its own Trainer(strategy="ddp").

    With `may_fail`, a rank that raised gives its traceback as a string.
    """
    with tempfile.TemporaryDirectory() as folder:
        shared = count, free_port(), folder, function, args
        ranks = [_CONTEXT.Process(target=_run, args=(rank, *shared)) for rank in range(count)]
        for process in ranks:
            process.start()
        deadline = time.monotonic() + timeout
        for process in ranks:
            process.join(max(0, deadline - time.monotonic()))
        hung = [process for process in ranks if process.is_alive()]
        for process in hung:
            process.kill()
        files = [Path(folder, str(rank)) for rank in range(count)]
        outcomes = [
            torch.load(file, weights_only=False) if file.exists() else (False, "no result")
            for file in files
        ]
    errors = "\n".join(result for succeeded, result in outcomes if not succeeded)
    assert not hung, f"{len(hung)} of {count} ranks hung.\n{errors}"
    assert may_fail or not errors, errors
    return [result for _, result in outcomes]


def _run(rank, count, port, folder, function, args):
    os.environ.update(LOCAL_RANK=str(rank), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.chdir(folder)
    torch.set_num_threads(1)
    try:
        outcome = True, function(*args)
    except BaseException:
        outcome = False, traceback.format_exc()
    torch.save(outcome, Path(folder, str(rank)))


def rank():
    return int(os.environ["LOCAL_RANK"])
