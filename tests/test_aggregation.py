"""Each TorchJD method makes the update that it makes of one big batch in plain torch."""

import copy
from functools import partial
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch.demos import BoringModel
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DistributedSampler, default_collate
from torchjd import aggregation as A
from torchjd import scalarization as S

from lightning_devmove import (
    ExactLoss,
    GradientAggregation,
    MasterWeightsPrecision,
    MultiTaskMixin,
    RegressionTask,
)
from lightning_devmove.aggregation import steps
from lightning_devmove.data.randomness import seed_of

from .helpers import make_trainer
from .models import (
    Body,
    Net,
    assert_same_weights,
    chunks,
    loader,
    make_rows,
    plain_losses,
    weights_of,
)
from .processes import rank, run_ranks
from .test_exact_gradient import Manual, unlabelled
from .test_sharded import fsdp
from .test_uneven_ranks import (
    CentredSyncBatchNorm,
    TwoHeads,
    as_loader,
    on_ranks,
    train_two_heads_plainly,
    two_head_batch,
)

pytestmark = pytest.mark.filterwarnings("ignore:Solution may be inaccurate")

NAMES = ["tox/a", "tox/b", "tox/c", "family", "logp", "tags", "rare"]
ROWS = make_rows(47)  # "rare" has labels in the first two steps alone
VECTOR = torch.linspace(0.2, 0.8, 7, dtype=torch.float64)
ALL = list(range(7))
BASES = {"Aggregator", "WeightedAggregator", "GramianWeightedAggregator", "Scalarizer"}
REFUSED = {A.NashMTL: (7,), A.ExcessMTL: (), A.PCD: (), S.FAMO: (7,)}
# From the slots that have labels to the arguments.
ARGUMENTS = {
    **dict.fromkeys((A.AlignedMTL, A.ConFIG, A.Constant, A.DualProj), lambda s: (VECTOR[s],)),
    **dict.fromkeys((A.UPGrad, S.Constant), lambda s: (VECTOR[s],)),
    **dict.fromkeys((A.CAGrad, A.FairGrad), lambda s: (0.5,)),
    **dict.fromkeys((A.Krum, A.TrimmedMean), lambda s: (1,)),
    **dict.fromkeys((S.PBI, S.STCH), lambda s: (0.5, VECTOR[s], VECTOR[s] / 4)),
    **dict.fromkeys((S.UW, S.IMTLL), lambda s: (len(s),)),
    A.GradDrop: lambda s: (lambda p: p, VECTOR[s]),
    S.COSMOS: lambda s: (0.5, VECTOR[s]),
}
OFFERED = [
    kind
    for package, base in ((A, A.Aggregator), (S, S.Scalarizer))
    for kind in (getattr(package, name) for name in package.__all__ if name not in BASES)
    if issubclass(kind, base)
]
DRIVEN = [kind for kind in OFFERED if kind not in REFUSED]


def name_of(kind):
    return f"{kind.__module__.split('.')[1]}.{kind.__name__}"


def make(kind, slots=ALL):
    return kind(*ARGUMENTS.get(kind, lambda s: ())(slots)).double()


def make_optimizer(parameters):
    return torch.optim.SGD(parameters, 0.1, weight_decay=0.1)


def jacobian_of(losses, body):
    options = {"retain_graph": True, "materialize_grads": True}
    rows = (torch.autograd.grad(loss, list(body.parameters()), **options) for loss in losses)
    return torch.stack([torch.cat([gradient.flatten() for gradient in row]) for row in rows])


def weighted_losses(body, rows):
    batch = default_collate(rows)
    found = plain_losses(body(batch["x"]), batch)
    return {NAMES.index(n): loss * (0.5 if n == "family" else 1) for n, loss in found.items()}


def train_plainly(kind, epochs=3, seed=0, clip=None, penalty=0.0):
    """A new method for each step's tasks, with the state that the papers give it."""
    body, learnt = Body(), [torch.zeros((), dtype=torch.float64, requires_grad=True) for _ in ALL]
    optimizer, means = make_optimizer([*body.parameters(), *learnt]), []
    cosines = torch.zeros(7, 7, dtype=torch.float64)
    for epoch in range(epochs):
        seen = [[] for _ in ALL]
        for number, rows in enumerate(chunks(ROWS, 12)):
            optimizer.zero_grad()
            by_slot = weighted_losses(body, rows)
            slots, losses = list(by_slot), torch.stack(list(by_slot.values()))
            method, index = make(kind, slots), torch.tensor(slots)
            torch.manual_seed(seed_of(seed, 4 * epoch + number))
            if kind is S.DWA:
                rates = means[-1][slots] / means[-2][slots] if epoch > 1 else 0 * VECTOR[slots]
                (len(slots) * (rates / 2).softmax(0) @ losses).backward()
            elif kind in (S.UW, S.IMTLL):
                ((name, _),) = method.named_parameters()
                own = {name: torch.stack([learnt[slot] for slot in slots])}
                torch.func.functional_call(method, own, losses).backward()
            elif issubclass(kind, S.Scalarizer):
                method(losses).backward()
            else:
                if kind is A.GradVac:
                    method(torch.zeros(len(slots), 1, dtype=torch.float64))
                    (state,) = method.buffers()
                    state.copy_(cosines[index[:, None], index])
                    torch.manual_seed(seed_of(seed, 4 * epoch + number))
                vector = method(jacobian_of(losses, body))
                if kind is A.GradVac:
                    cosines[index[:, None], index] = state
                losses.sum().backward()  # which leaves an idle head without a gradient
                parts = vector.split([parameter.numel() for parameter in body.parameters()])
                for parameter, part in zip(body.parameters(), parts):
                    parameter.grad = None if parameter.grad is None else part.view_as(parameter)
            (penalty * body.trunk.weight.square().sum()).backward()
            if clip:
                torch.nn.utils.clip_grad_norm_([*body.parameters(), *learnt], clip)
            optimizer.step()
            for slot, loss in by_slot.items():
                seen[slot].append(loss.detach())
        means.append(torch.stack([torch.stack(own).mean() for own in seen]))
    return weights_of(body)


class Plainly(Net):
    def configure_optimizers(self):
        return make_optimizer(self.parameters())


def fit(method, accumulation=1, ranks=1, model=None, rows=ROWS, path=None, callbacks=(), **options):
    model = model or Plainly(skips_idle=True)
    sampler = DistributedSampler(rows, ranks, rank() if ranks > 1 else 0, shuffle=False)
    options = {"max_epochs": 3, "accumulate_grad_batches": accumulation} | options
    trainer = on_ranks(ranks, callbacks=[GradientAggregation(method), *callbacks], **options)
    trainer.fit(model, loader(rows, 12 // accumulation // ranks, sampler=sampler), ckpt_path=path)
    return weights_of(model)


def tolerance(kind):
    """These stop their solvers at a residual, which rounding can move."""
    return 1e-4 if kind in (A.CAGrad, A.FairGrad, A.MGDA) else 1e-8


@pytest.mark.parametrize("kind", DRIVEN, ids=name_of)
def test_every_method_under_accumulation(kind):
    found = []
    for accumulation in (1, 4):
        torch.manual_seed(0)
        found.append(fit(make(kind), accumulation))
    for weights in found:
        assert_same_weights(weights, train_plainly(kind), tolerance(kind))


def fit_every_method():
    found = []
    for number, kind in enumerate(DRIVEN):
        torch.manual_seed(rank())
        found.append(fit(make(kind), 1 + number % 2, ranks=2))
    for kind in (S.GeometricMean, S.STCH):
        found.append(fit(make(kind), 1 + (DRIVEN.index(kind) + 1) % 2, ranks=2))
    return found


def test_every_method_on_two_ranks():
    kinds = [*DRIVEN, S.GeometricMean, S.STCH]
    for kind, first, second in zip(kinds, *run_ranks(2, fit_every_method), strict=True):
        assert torch.equal(first, second), kind
        assert (first - train_plainly(kind)).abs().max() < tolerance(kind), kind


@pytest.mark.parametrize("kind", REFUSED, ids=name_of)
def test_a_method_that_cannot_be_driven_is_refused_by_name(kind):
    with pytest.raises(ValueError, match=f"cannot run {kind.__name__}: "):
        GradientAggregation(kind(*REFUSED[kind]))


@pytest.mark.parametrize("kind", [A.PCGrad, S.UW, S.GeometricMean], ids=name_of)
def test_added_terms_and_clipping(kind):
    class Penalised(Plainly):
        def training_step(self, batch):
            return super().training_step(batch) + 0.3 * self.body.trunk.weight.square().sum()

    found = fit(make(kind), 3, model=Penalised(), gradient_clip_val=0.5)
    assert_same_weights(found, train_plainly(kind, clip=0.5, penalty=0.3))


@pytest.mark.parametrize("kind", [A.UPGrad, S.UW, S.STCH], ids=name_of)
@pytest.mark.parametrize(
    "plugin",
    [
        lambda: MasterWeightsPrecision("float16", init_scale=256),
        lambda: MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", 256.0)),
    ],
)
def test_half_precision_with_a_loss_scale(kind, plugin):
    rows = [{k: v.float() if v.is_floating_point() else v for k, v in r.items()} for r in ROWS]
    found = fit(make(kind).float(), 2, 1, Plainly(dtype=torch.float32), rows, plugins=[plugin()])
    expected = fit(make(kind).float(), 1, 1, Plainly(dtype=torch.float32), rows)
    assert_same_weights(found, expected, 2e-3)


def test_a_step_that_overflows_is_skipped_and_spoils_no_state():
    rows = [{k: v.float() if v.is_floating_point() else v for k, v in r.items()} for r in ROWS]
    plugin = MasterWeightsPrecision("float16", init_scale=2.0**20)
    found = fit(A.GradVac(), 2, 1, Plainly(dtype=torch.float32), rows, plugins=[plugin])
    assert 0 < plugin.skipped_steps < 12 and found.isfinite().all()


@pytest.mark.parametrize("kind", [S.DWA, S.UW, A.GradVac, A.Random], ids=name_of)
def test_a_resumed_run_reaches_the_unbroken_ones_weights(kind):
    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 0.9**n)]

    saver = L.pytorch.callbacks.ModelCheckpoint(".", "{epoch}", save_top_k=-1)
    options = {"max_epochs": 4, "enable_checkpointing": True, "callbacks": [saver]}
    whole = fit(make(kind), 2, model=Scheduled(), **options)
    torch.manual_seed(5)
    assert torch.load("epoch=1.ckpt", weights_only=True)
    assert torch.equal(fit(make(kind), 2, 1, Scheduled(), path="epoch=1.ckpt", **options), whole)


@pytest.mark.parametrize("kind", [A.Sum, S.Sum], ids=name_of)
def test_norms_and_the_mean_cosine_are_logged(kind):
    logger, body = CSVLogger("."), Body()
    fit(kind(), 3, logger=logger, log_every_n_steps=1, max_steps=1)
    jacobian = jacobian_of(weighted_losses(body, ROWS[:12]).values(), body)
    with open(f"{logger.log_dir}/metrics.csv") as file:
        row = dict(zip(*(next(file).strip().split(",") for _ in range(2))))
    norms = [float(row[f"train/{name}/grad_norm"]) for name in NAMES]
    assert norms == pytest.approx(jacobian.norm(dim=1).tolist())
    cosines = [torch.cosine_similarity(jacobian[a], jacobian[b], 0) for a in ALL for b in range(a)]
    assert float(row["train/grad_cosine"]) == pytest.approx(sum(cosines).item() / 21, abs=1e-7)


def test_a_jacobian_is_made_only_where_it_is_needed_and_within_its_limit():
    with mock.patch.object(steps, "MOST_VALUES", 100), mock.patch.object(steps, "Jacobian", None):
        for kind, accumulation in ((S.DWA, 4), (S.UW, 4), (S.GeometricMean, 1)):
            assert fit(make(kind), accumulation).isfinite().all()
        with pytest.raises(
            ValueError, match=r"GeometricMean needs each.*100 values. Found 7 tasks"
        ):
            fit(S.GeometricMean(), 4)


def test_a_step_without_labels_moves_nothing():
    for kind in (A.UPGrad, S.GeometricMean, S.UW):
        found = fit(make(kind), 2, rows=[unlabelled(row) for row in ROWS])
        assert torch.equal(found, weights_of(Body()))


@pytest.mark.parametrize("kind", [A.UPGrad, S.Mean], ids=name_of)
def test_a_gradient_that_the_step_takes_itself_is_the_plain_one_and_changes_no_update(kind):
    class Probing(Plainly):
        def training_step(self, batch):
            loss = super().training_step(batch)
            (found,) = torch.autograd.grad(loss, self.body.trunk.weight, retain_graph=True)
            assert found.any()
            return loss

    assert_same_weights(fit(make(kind), 4, model=Probing()), train_plainly(kind))


def test_a_step_that_passes_the_method_by_is_refused():
    class Summing(Plainly):
        def training_step(self, batch):
            return sum(self.gather_losses(self(batch), batch).losses.values())

    with pytest.raises(ValueError, match="would pass UPGrad by"):
        fit(A.UPGrad(), model=Summing())


def logging_every_third_step():
    return {"logger": CSVLogger("."), "log_every_n_steps": 3}


def test_activation_checkpointing_is_exact_or_refused():
    def checkpointed(is_reentrant):
        model = Plainly(skips_idle=True)
        run = partial(checkpoint, model.body.trunk.forward, use_reentrant=is_reentrant)
        model.body.trunk.forward = lambda x: run(x.detach().requires_grad_())
        return model

    assert_same_weights(fit(A.Mean(), 2, model=checkpointed(False)), train_plainly(A.Mean))
    with pytest.raises(ValueError, match="use_reentrant=False"):
        fit(A.UPGrad(), 2, model=checkpointed(True))
    found = fit(S.Mean(), 2, model=checkpointed(True), **logging_every_third_step())
    assert_same_weights(found, train_plainly(S.Mean))


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_part_goes_back_several_times_on_a_logging_step():
    model = Plainly(skips_idle=True)
    trunk = model.body.trunk.forward
    doubled = torch.compile(lambda x: 2 * trunk(x).exp().log(), backend="aot_eager")
    model.body.trunk.forward = lambda x: doubled(x) / 2
    found = fit(S.Mean(), 2, model=model, **logging_every_third_step())
    assert_same_weights(found, train_plainly(S.Mean))


class Embedded(MultiTaskMixin, L.LightningModule):
    def __init__(self):
        super().__init__()
        table = torch.linspace(-1, 1, 20, dtype=torch.float64).view(10, 2)
        self.table = torch.nn.Embedding.from_pretrained(table, freeze=False, sparse=True)

    def configure_tasks(self):
        return [RegressionTask("y", columns=["a", "b"])]

    def forward(self, batch):
        return self.table(batch["id"])

    def configure_optimizers(self):
        return torch.optim.SparseAdam(self.parameters(), 0.1)


def fit_sparse_embeddings(ranks):
    rows = [{"id": n % 7, "y": torch.tensor([n / 9, 0.5]).double()} for n in range(36)]
    twin = Embedded()
    optimizer = twin.configure_optimizers()
    for batch in map(default_collate, chunks(rows, 12) * 3):
        optimizer.zero_grad()
        (twin(batch) - batch["y"]).square().mean(0).sum().backward()
        optimizer.step()
    for method in (A.Sum(), S.Sum()):
        found = fit(method, 2, ranks, Embedded(), rows, **logging_every_third_step())
        assert_same_weights(found, weights_of(twin))


def test_a_sparse_gradient_stays_sparse():
    fit_sparse_embeddings(1)


def test_an_idle_tasks_entry_keeps_its_value_and_momentum():
    def after(steps):
        method, model = make(S.UW), Net(skips_idle=True)
        fit(method, model=model, max_steps=steps)
        (parameter,) = method.parameters()
        state = model.trainer.optimizers[0].state[parameter].values()
        return torch.stack([parameter.detach(), *(one for one in state if one.ndim)])

    second, fourth = after(2), after(4)
    assert len(second) > 1 and second.all()
    assert (second == fourth).all(0).tolist() == [name == "rare" for name in NAMES]


@pytest.mark.filterwarnings("ignore")
def test_a_finder_leaves_the_methods_parameters_as_it_found_them():
    method, model, found = make(S.UW), Plainly(), []
    model.lr = 0.1

    class Finder(L.pytorch.callbacks.LearningRateFinder):
        def on_fit_start(self, *arguments):
            self.lr_find(*arguments)
            found.extend(one.detach().clone() for one in method.parameters())

    fit(method, model=model, callbacks=[Finder(num_training_steps=15, update_attr=False)])
    assert len(found) == 1 and not found[0].any()


def uneven_ranks_and_sync_batch_norm():
    fit_sparse_embeddings(2)
    labelled = [("ab", ""), ("a", "b"), ("", ""), ("b", "ab")]
    pairs = [
        [two_head_batch(one, 2 * n + r) for r, one in enumerate(p)] for n, p in enumerate(labelled)
    ]
    for method in (A.Sum(), S.Sum()):
        model, callbacks = TwoHeads(in_head=CentredSyncBatchNorm), [GradientAggregation(method)]
        trainer = on_ranks(2, accumulate_grad_batches=2, callbacks=callbacks)
        trainer.fit(model, as_loader([pair[rank()] for pair in pairs], list))
        twin = TwoHeads(in_head=CentredSyncBatchNorm)
        assert_same_weights(weights_of(model), train_two_heads_plainly(twin, chunks(pairs, 2)))

    class Skipping(Plainly):
        def training_step(self, batch):
            return super().training_step(batch) if self.global_rank == 0 else None

    for kind in (A.UPGrad, S.GeometricMean):
        own = ROWS[: 12 if rank() else 47]
        callbacks, model = [GradientAggregation(make(kind))], Skipping()
        on_ranks(2, callbacks=callbacks, max_epochs=3).fit(model, loader(own, 12))
        assert_same_weights(weights_of(model), train_plainly(kind))
    with pytest.raises(ValueError, match="Use DDP"):
        make_trainer(**fsdp(), callbacks=[GradientAggregation(A.Sum())]).fit(Net(), loader(ROWS, 4))


def test_uneven_ranks_and_sync_batch_norm():
    run_ranks(2, uneven_ranks_and_sync_batch_norm, timeout=60)


class Combining(Plainly):
    def __init__(self, combine):
        super().__init__()
        self.combine = combine

    def combine_losses(self, shares):
        return self.combine(shares)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": Manual()}, "automatic optimization"),
        ({"model": Combining(sum)}, "combine_losses"),
        ({"model": BoringModel()}, "MultiTaskMixin"),
        ({"callbacks": [ExactLoss()]}, "beside ExactLoss"),
        ({"method": A.UPGrad(VECTOR[:5])}, r"one entry for each task or column, 7 in all.*\[5\]"),
        ({"method": A.Krum(4)}, "Krum failed, in a step with labels for 6 tasks"),
        ({"method": A.GramianWeightedAggregator(A.CRMOGMWeighting(A.MGDAWeighting()))}, "CRMOGM"),
    ],
)
@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
def test_bad_setups_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        fit(**{"method": A.Sum()} | options)


@pytest.mark.parametrize(
    "combine",
    [
        lambda shares: shares.losses.log().mean().exp(),
        lambda shares: shares.losses.max(),
        lambda shares: shares.losses.mean(),
        lambda shares: (shares.losses / shares.losses.detach()).sum(),
        lambda shares: shares.losses.sum() + 1,
        lambda shares: shares.losses.clamp(max=20).sum(),
    ],
)
def test_a_combination_that_is_not_linear_is_refused_where_it_is_inexact(combine):
    make_trainer().fit(Combining(combine), loader(ROWS, 12))
    with pytest.raises(ValueError, match=r"not linear.*GradientAggregation"):
        make_trainer(accumulate_grad_batches=4).fit(Combining(combine), loader(ROWS, 3))


def test_a_combination_that_stops_being_linear_is_refused():
    model = Combining(lambda shares: shares.losses.sum() ** (1 + model.current_epoch))
    with pytest.raises(ValueError, match="not linear"):
        make_trainer(accumulate_grad_batches=4, max_epochs=2).fit(model, loader(ROWS, 3))
    assert model.current_epoch == 1


class Annealed(Net):
    def __init__(self):
        super().__init__()
        self.tasks, self.scores = super().configure_tasks(), []

    def configure_tasks(self):
        return self.tasks

    def on_train_epoch_end(self):
        self.scores.append(self.trainer.callback_metrics["val/loss"].item())

    def on_train_epoch_start(self):
        self.tasks[1].weight *= 0.5


def test_scores_keep_the_first_weights_and_a_resume_the_current_ones():
    def run(model, epochs, path=None):
        trainer = make_trainer(max_epochs=epochs)
        trainer.fit(model, loader(ROWS, 12), loader(ROWS, 47), ckpt_path=path)
        return trainer

    run(whole := Annealed(), 3)
    expected = sum(weighted_losses(whole.body, ROWS).values()).item()
    assert whole.scores[-1] == pytest.approx(expected) and whole.tasks[1].weight == 0.0625
    run(Annealed(), 2).save_checkpoint("second.ckpt")
    run(resumed := Annealed(), 3, "second.ckpt")
    assert resumed.scores == whole.scores[2:] and resumed.tasks[1].weight == 0.0625
    assert torch.equal(weights_of(copy.deepcopy(resumed)), weights_of(whole))


def test_a_weight_that_an_earlier_fit_has_changed_is_in_a_later_fits_checkpoint():
    model = Annealed()
    make_trainer().fit(model, loader(ROWS, 12), loader(ROWS, 47))
    model.on_train_epoch_start = lambda: None
    (trainer := make_trainer()).fit(model, loader(ROWS, 12), loader(ROWS, 47))
    trainer.save_checkpoint("later.ckpt")
    resumed = Annealed()
    make_trainer(max_epochs=2).fit(resumed, loader(ROWS, 12), loader(ROWS, 47), None, "later.ckpt")
    assert resumed.tasks[1].weight == 0.125
