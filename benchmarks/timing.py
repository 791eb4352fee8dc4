"""Timing contenders side by side, and printing the result as a Markdown table."""

import ctypes
import logging
import platform
import statistics
import time
import warnings

import lightning as L
import torch

QUIET = {
    "devices": 1,
    "max_epochs": 1,
    "logger": False,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "num_sanity_val_steps": 0,
}


def start(device="cpu"):
    """Silence Lightning and say what the figures are measured on. The CPU gets one thread."""
    warnings.simplefilter("ignore")
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    if device == "cpu":
        torch.set_num_threads(1)
    hardware = platform.machine() if device == "cpu" else torch.cuda.get_device_name()
    versions = f"Python {platform.python_version()}, torch {torch.__version__}"
    print(f"{hardware}, {torch.get_num_threads()} threads, {versions}, Lightning {L.__version__}")


def keep_freed_memory():
    """By chance, glibc gives one contender's memory back after each step, which slows that one."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold, arena_max = -1, -3, -8
        for option, value in ((trim_threshold, 2**30), (mmap_threshold, 2**25), (arena_max, 1)):
            ctypes.CDLL(None).mallopt(option, value)


def compare(contenders, rounds=9, least_seconds=0.01, wait=lambda: None):
    """Median seconds a call for each named function. Turns alternate, so drift hits all alike."""

    def seconds(function, calls):
        began = time.perf_counter()
        for _ in range(calls):
            function()
            wait()
        return (time.perf_counter() - began) / calls

    calls = {}
    for name, function in contenders.items():
        if seconds(function, 1) > 20 * least_seconds:
            calls[name] = 1
        else:
            calls[name] = max(1, int(least_seconds / seconds(function, 3)))
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            times[name].append(seconds(function, calls[name]))
    return {name: statistics.median(found) for name, found in times.items()}


def show_time(seconds):
    for unit, size in (("s", 1), ("ms", 1e-3)):
        if seconds >= size:
            return f"{seconds / size:.3g} {unit}"
    return f"{seconds * 1e6:.3g} µs"


def print_table(title, header, rows):
    print(f"\n### {title}\n")
    for row in (header, ["---"] * len(header), *rows):
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
