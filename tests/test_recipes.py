"""Each recipe's own model, tasks, callbacks and data give the gradient of one big batch.

The references are plain torch, and take no loss from the page.
"""

import copy
import itertools
import subprocess
import sys
import types
from dataclasses import dataclass

import lightning as L
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, Subset

from lightning_devmove import PredictionCollector

from .helpers import QUIET, ROOT, make_trainer
from .test_docs import EXAMPLES

pytestmark = pytest.mark.filterwarnings("ignore")

RECIPES = ROOT / "docs" / "recipes"
TOLERANCE = 1e-4
# Enough for a model to make confident pseudo-labels, and too few for its gradient to vanish.
WARM_UP_STEPS = 12
BATCH_SIZE, BATCHES = 7, 4
ROWS = BATCH_SIZE * BATCHES - 2  # so that even a mean over rows needs weighing


def next_token(module, batch):
    logits = module.model(batch["input_ids"]).logits
    return F.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


def tagging(module, batch):
    return F.cross_entropy(module(batch).transpose(1, 2), batch["tags"])


def ctc(module, batch):
    losses = []
    for logits, frames, targets in zip(module(batch), batch["frames"], batch["targets"]):
        targets = targets[targets != -100]
        if len(targets):
            lengths = [int(frames)], [len(targets)]
            log_probs = logits[:frames, None].log_softmax(-1)
            losses.append(F.ctc_loss(log_probs, targets[None], *lengths, reduction="sum"))
    return torch.stack(losses).mean()


def scene(module, batch):
    outputs, classes, depth = module(batch), batch["classes"].long(), batch["depth"]
    dices = []
    for probs, labels in zip(outputs["classes"].softmax(1), classes):
        known = labels != 255
        for number in range(len(probs) if known.any() else 0):
            guess, truth = probs[number][known], labels[known] == number
            dices.append((2 * guess[truth].sum() + 1) / (guess.sum() + truth.sum() + 1))
    return (
        F.cross_entropy(outputs["classes"], classes, ignore_index=255)
        + (1 - torch.stack(dices).mean())
        + F.mse_loss(outputs["depth"][:, 0][depth > 0], depth[depth > 0] - 4)
    )


def molecules(module, batch, is_weighted=False):
    outputs = module(batch)
    weights = batch["w"] if is_weighted else batch["w"] > 0
    losses = F.binary_cross_entropy_with_logits(outputs["tox"], batch["y"], reduction="none")
    known = ~batch["pic50"].isnan()
    wanted = (batch["pic50"][known] - module.hparams.mean) / module.hparams.std
    errors = outputs["pic50"][known, 0] - wanted
    is_wrong = ~batch["censored"][known] | (errors > 0)
    tox = ((losses * weights).sum(0) / weights.sum(0)).sum()
    return tox + errors[is_wrong].square().sum() / known.sum()


def pointwise(module, batch):
    return F.binary_cross_entropy_with_logits(module(batch), batch["clicked"].float())


def pairwise(module, batch):
    total, users = 0, 0
    for scores, relevance in zip(module(batch), batch["relevance"]):
        items = [(score, grade) for score, grade in zip(scores, relevance) if not grade.isnan()]
        gaps = [a - b for (a, high), (b, low) in itertools.permutations(items, 2) if high > low]
        users += bool(items)
        if gaps:
            total = total - F.logsigmoid(torch.stack(gaps)).mean()
    return total / users


def fixmatch(module, batch):
    weak, strong = module.net(batch["weak"]), module.net(batch["strong"])
    sure = weak.softmax(1).amax(1) >= 0.95
    assert sure.any()
    pseudo = F.cross_entropy(strong[sure], weak.argmax(1)[sure], reduction="sum") / len(weak)
    return F.cross_entropy(weak, batch["y"]) + 0.5 * pseudo


def distillation(module, batch):
    logits, taught = module.net(batch["weak"]), module.teacher(batch["weak"])
    soft = F.cross_entropy(logits / 2, (taught / 2).softmax(1))  # the divergence plus a constant
    return F.cross_entropy(logits, batch["y"]) + 4 * soft


def own_kinds(module, batch):
    outputs, graded, aged = module(batch), batch["grade"] != -100, ~batch["age"].isnan()
    logits, grades = outputs["grade"][graded], batch["grade"][graded]
    ordinal = sum(
        F.binary_cross_entropy_with_logits(logits[:, k], (grades > k).float()) for k in range(3)
    )
    mean, log_variance = outputs["age"][aged].T
    return ordinal + F.gaussian_nll_loss(mean, (batch["age"][aged] - 50) / 10, log_variance.exp())


def three_heads(module, batch):
    outputs, known = module(batch), ~batch["melting"].isnan()
    return (
        F.binary_cross_entropy_with_logits(outputs["toxic"][:, 0], batch["toxic"].float())
        + F.cross_entropy(outputs["family"], batch["family"])
        + F.mse_loss(outputs["melting"][known, 0], (batch["melting"][known] - 400) / 50)
    )


def detection(module, batch):
    detections, wanted = module.net(batch["image"]), batch["image"][..., 0]
    objectness = F.binary_cross_entropy_with_logits(detections[..., 0], wanted, reduction="sum")
    size = (detections[..., 1] - 2 * batch["image"][..., 1])[wanted == 1].abs().sum()
    return (objectness + 0.5 * size) / wanted.sum()


def quantiles(module, batch):
    outputs, known = module(batch), batch["observed"]
    wanted = (batch["future"].double() - torch.tensor([15, 101_325])) / torch.tensor([8, 300])
    total = 0.0001 * outputs["penalty"].sum(1).mean()  # at the warm-up's first weight
    for name, q in (("q10", 0.1), ("q90", 0.9)):
        errors = wanted - outputs[name]
        losses = errors.abs() * torch.where(errors > 0, q, 1 - q) * known
        total = total + (losses.sum((0, 1)) / known.sum((0, 1))).sum()
    return total


# By page, and by the class of each module that the page fits.
REFERENCES = {
    "causal-lm": dict.fromkeys(["FineTuner", "WithPerplexity", "WithOwnLoss", "Fused"], next_token),
    "tagging-and-ctc": {"Tagger": tagging, "Transcriber": ctc},
    "segmentation-and-depth": {"SceneNet": scene},
    "molecules": {"PropertyNet": molecules},
    "detection": {"Detector": detection},
    "forecasting": {"Forecaster": quantiles},
    "ranking": {"Pointwise": pointwise, "Pairwise": pairwise},
    "pseudo-labels-and-distillation": {"FixMatch": fixmatch, "Student": distillation},
    "own-task": {"Net": own_kinds},
    "serving-and-export": {"Net": three_heads},
}


@dataclass
class Fit:
    module: L.LightningModule
    callbacks: list
    loader: DataLoader


@pytest.fixture
def run_page(monkeypatch):
    """Runs a page with its fits cut short, and returns its names and its fits by class."""

    def run(name, old="", new="", steps=WARM_UP_STEPS):
        fits = {}

        class ShortTrainer(L.Trainer):
            def __init__(self, callbacks=(), **options):
                self.given = copy.deepcopy(list(callbacks))
                short = {"max_epochs": -1, "max_steps": steps, "check_val_every_n_epoch": 1}
                super().__init__(**{**options, **QUIET, **short}, callbacks=list(callbacks))

            def fit(self, module, train, val=None):
                super().fit(module, train)
                # A copy, since the page may go on to freeze it as a teacher.
                fits[type(module).__name__] = Fit(copy.deepcopy(module), self.given, train)
                if val is not None:
                    self.validate(module, val, verbose=False)

        code = "\n".join(code for code, _ in EXAMPLES[RECIPES / f"{name}.md"])
        assert old in code
        page = types.ModuleType("page")
        monkeypatch.setitem(sys.modules, "page", page)
        with monkeypatch.context() as patch:
            patch.setattr(L, "Trainer", ShortTrainer)
            exec(compile(code.replace(old, new), name, "exec"), vars(page))
        return page, fits

    return run


def trained(module):
    return [parameter for parameter in module.parameters() if parameter.requires_grad]


class TakeGradient(L.Callback):
    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.gradient = parameters_to_vector(parameter.grad for parameter in trained(pl_module))


def gradient_error(fit, reference):
    """Of one accumulated step, relative to the reference on the same rows as one batch."""
    rows, collate = Subset(fit.loader.dataset, range(ROWS)), fit.loader.collate_fn
    loss = reference(fit.module, collate([rows[number] for number in range(ROWS)]))
    true = parameters_to_vector(torch.autograd.grad(loss, trained(fit.module)))
    taken = TakeGradient()
    trainer = make_trainer(accumulate_grad_batches=BATCHES, callbacks=[*fit.callbacks, taken])
    trainer.fit(fit.module, DataLoader(rows, BATCH_SIZE, collate_fn=collate))
    assert trainer.global_step == 1
    return float((taken.gradient - true).norm() / true.norm())


def test_every_recipe_has_references():
    assert {page.stem for page in RECIPES.glob("*.md") if EXAMPLES[page]} == set(REFERENCES)


@pytest.mark.parametrize("name", REFERENCES)
def test_an_accumulated_step_has_the_gradient_of_one_big_batch(name, run_page):
    _, fits = run_page(name)
    assert set(fits) == set(REFERENCES[name])
    for kind, fit in fits.items():
        assert gradient_error(fit, REFERENCES[name][kind]) < TOLERANCE, kind


def test_the_fused_loss_is_exact_without_torchs_own(run_page, monkeypatch):
    monkeypatch.delattr(torch.nn, "LinearCrossEntropyOptions", raising=False)
    _, fits = run_page("causal-lm", "chunk=64", "chunk=20", steps=1)
    assert gradient_error(fits["Fused"], next_token) < TOLERANCE


def test_deepchems_weights_serve_as_sample_weights(run_page):
    _, fits = run_page("molecules", 'mask="w"', 'sample_weight="w"')
    error = gradient_error(fits["PropertyNet"], lambda *given: molecules(*given, is_weighted=True))
    assert error < TOLERANCE


MISTAKES = [
    ("causal-lm", "FineTuner", 'ExactLoss("labels", shift=1)', "ExactLoss()"),
    ("causal-lm", "Fused", '"labels", shift=1, reduction', '"labels", reduction'),
    ("tagging-and-ctc", "Transcriber", "loss=ctc,", 'loss=ctc, average_over="labels",'),
    ("segmentation-and-depth", "SceneNet", " * mask[:, None]", ""),
    ("molecules", "PropertyNet", 'mask="w",', ""),
    ("ranking", "Pairwise", " & mask[:, None]", ""),
    ("pseudo-labels-and-distillation", "Student", '"distil", reduction="sum"', '"distil"'),
    ("own-task", "Net", "losses.sum(1)", "losses.mean(1)"),
]


@pytest.mark.parametrize(("name", "kind", "old", "new"), MISTAKES, ids=[m[1] for m in MISTAKES])
def test_a_mistake_in_a_recipe_is_noticed(name, kind, old, new, run_page):
    _, fits = run_page(name, old, new, steps=2)
    assert gradient_error(fits[kind], REFERENCES[name][kind]) > 20 * TOLERANCE


def test_the_exported_program_equals_the_module_and_the_collector(run_page):
    page, fits = run_page("serving-and-export")
    collector = PredictionCollector()
    make_trainer(callbacks=[collector]).predict(fits["Net"].module, DataLoader(page.data, 100))
    exported = page.loaded(page.x)
    torch.testing.assert_close(exported, page.served(page.x))
    compiled = torch.compile(page.served, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(exported, compiled(page.x))
    for name, values in exported.items():
        torch.testing.assert_close(values, collector.results[name].probs, check_dtype=False)


def test_the_exported_program_and_the_weights_load_with_torch_alone(run_page):
    page, _ = run_page("serving-and-export")
    torch.save((page.x, page.served(page.x)), "expected.pt")
    code = """
import sys
sys.modules.update(lightning_devmove=None, lightning=None, pytorch_lightning=None)
import torch
x, expected = torch.load("expected.pt")
torch.testing.assert_close(torch.export.load("net.pt2").module()(x), expected)
weights = torch.load("net.ckpt", weights_only=True)["state_dict"]
assert all(name.startswith("heads.") for name in weights)
"""
    subprocess.run([sys.executable, "-c", code], check=True)
