"""What ExactLoss counts, on the host and on a device, where nothing may sync."""

import lightning as L
import pytest
import torch

from lightning_devmove import BatchTransfer, ExactLoss
from lightning_devmove.exact_loss.doubts import doubt_of_labels

from . import simulated_device as sim
from .exact_loss_models import (
    Evaluated,
    Model,
    as_loader,
    assert_close,
    assert_exact,
    big_batch_loss,
    fit,
    in_steps,
    make_batches,
    random_case,
    summed_loss,
    train_plainly,
    weights_of,
)
from .helpers import make_trainer
from .test_simulated_device import run

pytestmark = pytest.mark.filterwarnings("ignore:`training_step` returned `None`")

BATCHES = make_batches(1, 12, 0, 7, 2, 9)


def with_fields(batches, **makers):
    return [{**b, **{name: make(b["y"] != -100) for name, make in makers.items()}} for b in batches]


@pytest.mark.parametrize(
    ("count", "make", "options"),
    [
        ("n", lambda mask: mask, {}),
        ("n", lambda mask: mask.long(), {"ignore_index": 0}),
        ("n", lambda mask: torch.where(mask, 1.0, torch.nan), {}),
        ("n", lambda mask: torch.cat([mask[:, :1], mask], 1), {"shift": 1}),
        ("n", lambda mask: int(mask.sum()), {}),
        ("n.0.tokens", lambda mask: [{"tokens": mask.sum()}], {}),
        (lambda batch: batch["n"].sum(), lambda mask: mask.sum(1), {}),
    ],
)
def test_the_kinds_of_count(count, make, options):
    model = Model()
    fit(model, with_fields(BATCHES, n=make), 4, exact=ExactLoss(count, **options))
    assert_exact(model, in_steps(4, BATCHES))


def test_rows_are_the_default():
    model, batches = Model(), [*make_batches(6, rows=1), *make_batches(30, rows=5)]
    fit(model, batches, 2, exact=ExactLoss())
    assert_exact(model, [batches])


def without_first_row(batches):
    return [{**b, "y": torch.cat([torch.full_like(b["y"][:1], -100), b["y"][1:]])} for b in batches]


class Editing(Evaluated):
    """Takes the labels of each batch's first row away."""

    validation_step = None

    def __init__(self, how):
        super().__init__()
        self.how = how

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return without_first_row([batch])[0] if self.how == "hook" else batch

    def step(self, batch):
        if self.how == "replace":
            batch["y"] = without_first_row([batch])[0]["y"]
        elif self.how in ("in place", "pop", "data"):
            (batch["y"].data if self.how == "data" else batch["y"])[0].fill_(-100)
        return super().step({"x": batch["x"], "y": batch.pop("y")} if self.how == "pop" else batch)


def count_labels(batch):
    return (batch["y"] != -100).sum()


EDITS = [(how, "y") for how in ("hook", "replace", "in place", "pop")]
EDITS += [("hook", count_labels), ("in place", count_labels)]


def check_edits(how, count, *callbacks, **options):
    counts, model = (3, 12, 1, 7, 9, 11), Editing(how)
    kept = without_first_row(make_batches(*counts))
    trainer = fit(model, make_batches(*counts), 4, *callbacks, exact=ExactLoss(count), **options)
    assert_exact(model, in_steps(4, kept))
    (found,) = trainer.test(model, as_loader(make_batches(*counts)), verbose=False)
    assert found["test/exact_loss"] == pytest.approx(big_batch_loss(model.cpu().net, kept).item())


@pytest.mark.parametrize(("how", "count"), EDITS)
def test_the_count_is_of_the_labels_as_the_step_had_them(how, count):
    check_edits(how, count)


class Weighted(Evaluated):
    """Its loss is the batch's "value", and with `tells_count` it passes on "ntokens"."""

    def step(self, batch):
        loss = self.net[0].bias.sum() * 0 + batch["value"].float()
        return {"loss": loss, "sample_size": batch["ntokens"]} if self.tells_count else loss


def check_unrounded(count, *callbacks, **options):
    pairs = ((0.0, 257.0), (1.0, 1003.0))  # bfloat16 has neither count
    data = as_loader([{"value": torch.tensor(v), "ntokens": torch.tensor(n)} for v, n in pairs])
    exact = ExactLoss(count)
    trainer = make_trainer(callbacks=[exact, *callbacks], precision="bf16-true", **options)
    trainer.fit(Weighted(tells_count=count is None), data, data)
    found = [trainer.callback_metrics[f"{stage}/exact_loss"].item() for stage in ("train", "val")]
    (tested,) = trainer.test(trainer.lightning_module, data, verbose=False)
    assert [*found, tested["test/exact_loss"]] == pytest.approx([1003 / 1260] * 3, abs=1e-6)


@pytest.mark.parametrize("transfers", [0, 1])
@pytest.mark.parametrize("count", ["ntokens", lambda batch: float(batch["ntokens"]), None])
@pytest.mark.filterwarnings("ignore:The input at .* holds whole numbers")
@pytest.mark.filterwarnings("ignore:The batch has no label in any")
def test_a_number_is_read_before_the_cast(count, transfers):
    check_unrounded(count, *[BatchTransfer()] * transfers)


@pytest.mark.parametrize(
    ("size", "message"),
    [
        (torch.tensor(300, dtype=torch.bfloat16), "half precision"),
        (-1, "finite number from 0 up"),
        (None, "Found None"),
        (torch.ones(2), r"shape \[2\]"),
    ],
)
def test_a_bad_sample_size_is_an_error(size, message):
    model = Model()
    model.step = lambda batch: {"loss": summed_loss(model.net, batch)[0], "sample_size": size}
    with pytest.raises(ValueError, match=f'"sample_size".*{message}'):
        fit(model, BATCHES, 2)


@pytest.mark.parametrize(
    ("count", "message"), [("attention_mask", "ignore_index=0"), ("ntokens", "not added up")]
)
def test_a_count_that_holds_no_labels_is_refused(count, message):
    makers = {"attention_mask": torch.Tensor.long, "ntokens": lambda mask: mask.sum(1)}
    with pytest.raises(ValueError, match=message):
        fit(Model(), with_fields(BATCHES[:2], **makers), 2, exact=ExactLoss(count))


def test_an_epoch_that_counts_nothing_draws_a_warning():
    with pytest.warns(UserWarning, match="whole epoch"):
        fit(Model(), with_fields(BATCHES[:2], none=torch.zeros_like), 2, exact=ExactLoss("none"))


@pytest.mark.parametrize("name", ["GPT2LMHeadModel", "BartForCausalLM", "BertForMaskedLM"])
def test_the_advice_on_shift_is_what_a_hugging_face_models_loss_does(name):
    import transformers

    kind, sizes = getattr(transformers, name), {"vocab_size": 9, "hidden_size": 16}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 1, "decoder_layers": 1}
    layers = layers if "Bart" in name else dict(list(layers.items())[:2])
    model, ids = kind(kind.config_class(**sizes, **layers)).eval(), torch.tensor([[3, 4, 5]])
    other = ids.masked_fill(ids == 3, 7)
    shift = int(model(ids, labels=ids).loss == model(ids, labels=other).loss)
    assert doubt_of_labels(model, ("labels",), ids, shift) is None
    assert "shift" in doubt_of_labels(model, ("labels",), ids, 1 - shift)


def test_validation_that_forgets_the_sample_size_draws_a_warning():
    model = Evaluated(tells_count=True)
    model.validation_step = lambda batch: model.step(batch)["loss"]
    with pytest.warns(UserWarning, match="Return it from every step"):
        fit(model, BATCHES[:2], 2, val=as_loader(BATCHES[:2]))


def test_a_hugging_face_output_is_exact_and_a_wrong_count_for_it_draws_a_warning():
    from transformers import GPT2Config, GPT2LMHeadModel

    class Causal(Model):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            sizes = {"vocab_size": 9, "n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 5}
            drops = {f"{part}_pdrop": 0.0 for part in ("resid", "embd", "attn")}
            self.net = GPT2LMHeadModel(GPT2Config(**sizes, **drops))

        def step(self, batch):
            return self.net(**batch, use_cache=False)

    ids = torch.randint(9, (3, 5))
    labels = ids.masked_fill(torch.arange(5) >= torch.tensor([[2], [5], [3]]), -100)
    rows = [{"input_ids": i[None], "labels": y[None]} for i, y in zip(ids, labels)]
    model, whole = Causal(), Causal()
    fit(model, rows, 3, exact=ExactLoss("labels", shift=1))
    make_trainer().fit(whole, as_loader([{"input_ids": ids, "labels": labels}]))
    assert_close(weights_of(model), weights_of(whole), 1e-6)
    assert model.outputs[0]["logits"].shape == (1, 5, 9)
    for count in (None, "labels"):
        with pytest.warns(UserWarning, match=r"GPT2LMHeadModel.*shift=1"):
            fit(Causal(), rows, 3, exact=ExactLoss(count))


class Syncs(L.Callback):
    """The syncs from the end of one training or test batch to the end of the next."""

    def __init__(self):
        self.counts = []

    def on_train_batch_end(self, *_):
        self.counts.append(sim.events.pop("syncs", 0))

    def on_train_start(self, *_):
        sim.events.clear()

    on_test_batch_end, on_test_start = on_train_batch_end, on_train_start


def on_the_device():
    for seed in range(16):
        options, accumulation, (batches,) = random_case(seed)
        model, syncs = Model(**options), Syncs()
        added = [syncs, *[BatchTransfer(prefetch=seed % 4)] * (seed % 3 == 0)]
        fit(model, batches, accumulation, *added, **sim.trainer_options())
        steps = in_steps(accumulation, batches)
        assert_close(weights_of(model), expected_on_a_device(steps, model.tells_count))
        assert syncs.counts == [0] * len(batches)
    batches = make_batches(0, 1, 12, 0, 12, 2, dtype=torch.float32)
    model, syncs = Model(tells_count=True, dtype=torch.float32), Syncs()
    fit(model, batches, 6, syncs, precision="16-true", **sim.trainer_options())
    assert_exact(model, [batches], 2e-3)
    assert syncs.counts == [0] * 6
    for how, count in EDITS:
        check_edits(how, count, syncs := Syncs(), **sim.trainer_options())
        assert syncs.counts == [0] * 12
    for count in ("ntokens", lambda batch: float(batch["ntokens"]), None):
        check_unrounded(count, syncs := Syncs(), **sim.trainer_options())
        assert syncs.counts == [0] * 4
    with pytest.raises(RuntimeError, match=r"`\.data`"):
        fit(Editing("data"), make_batches(12, 12), 2, **sim.trainer_options())
    model = Model()
    exact = ExactLoss(lambda batch: model.net[0].bias.sum() * 0 - 1)
    with pytest.raises(RuntimeError, match="from 0 up"):
        fit(model, BATCHES, 2, exact=exact, **sim.trainer_options())


def expected_on_a_device(steps, is_counted_there):
    """An empty step whose count the host does not know has a gradient of zeros."""
    run = [step for step in steps if not all(batch["skip"] for batch in step)]
    return train_plainly(run, steps_when_empty=is_counted_there)[0]


def test_a_device_gives_the_same_weights_with_no_sync():
    run(on_the_device)
