"""What _private.py and the adapter assume of torch, torchmetrics and Lightning."""

import ast
import graphlib
import re
from contextlib import nullcontext

import lightning as L
import pytest
import torch
from torchdata.stateful_dataloader import StatefulDataLoader
from torchmetrics import CatMetric, MaxMetric, MeanSquaredError

from lightning_devmove import BatchTransfer, _private
from lightning_devmove.patches import Patches
from lightning_devmove.trainer.adapter import logs, loops

from .containers import Holder, Registered
from .helpers import ROOT, make_trainer
from .test_trainer_transfer import Plain, batches

PACKAGE = ROOT / "lightning_devmove"
TREES = {path: ast.parse(path.read_text(encoding="utf-8")) for path in PACKAGE.rglob("*.py")}


def test_folders_import_one_way_and_modules_form_no_circle():
    layers = ["batches", "tasks", "scores", "data", "trainer"]
    layers += ["exact_loss", "aggregation", "predictions", "precision"]
    assert {path.parent.name for path in TREES} == {PACKAGE.name, "adapter", *layers}
    imports = {}
    for path, tree in TREES.items():
        imports[path] = set()
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level:
                base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
                files = (
                    one.with_suffix(".py") for one in (base, *(base / n.name for n in node.names))
                )
                imports[path] |= TREES.keys() & files
            elif isinstance(node, (ast.Import, ast.ImportFrom)):
                words = set(re.findall(r"\w+", ast.unparse(node)))
                assert PACKAGE.name not in words, f"{path} must import its own package relatively"
                if path.parent.name in layers[:4]:
                    assert not words & {"lightning", "pytorch_lightning"}, path
    graphlib.TopologicalSorter(imports).prepare()
    for path, imported in imports.items():
        own, *theirs = (one.relative_to(PACKAGE).parts[0] for one in (path, *imported))
        later = layers[layers.index(own) + 1 :] if own in layers else []
        assert not set(theirs) & set(later), path
        assert path.parent.name != "adapter" or not {"tasks", "scores"} & set(theirs), path


def test_a_lightning_whose_names_have_moved_is_refused_at_setup(monkeypatch):
    monkeypatch.delattr(type(make_trainer().fit_loop), "_should_accumulate")
    with pytest.raises(RuntimeError, match=r"needs `Trainer.fit_loop._should_accumulate`"):
        make_trainer(callbacks=[BatchTransfer()]).test(Plain(), batches())


def test_clones_have_storage_of_their_own():
    pieces = torch.arange(256, dtype=torch.uint8).split(128)
    for piece, clone in zip(pieces, _private.clone_all(pieces)):
        assert torch.equal(piece, clone) and clone.untyped_storage().nbytes() == 128


def test_gradients_are_multiplied_in_place_and_sparse_values_mapped_uncoalesced():
    dense = torch.ones(2)
    sparse = torch.sparse_coo_tensor([[0, 0]], [1.0, 2.0], (2,), check_invariants=True)
    for factor in (2.0, torch.tensor(3.0)):
        _private.multiply_all([dense, sparse], factor)
    assert dense.tolist() == [6, 6] and sparse.to_dense().tolist() == [18, 0]
    assert _private.map_sparse_values(sparse, torch.ones_like).to_dense().tolist() == [2, 0]


def test_a_loader_makes_every_iterator_within_the_context():
    for kind in (torch.utils.data.DataLoader, StatefulDataLoader):
        data, entered = kind(range(2)), []
        assert _private.surround_worker_starts(data, lambda d, e=entered: nullcontext(e.append(d)))
        clone = _private.unstarted_copy(data, batch_sampler=[[1]])
        assert (list(data), list(clone), entered) == ([0, 1], [1], [data, clone])
        _private.restore_worker_starts(data)
        assert (list(data), len(entered)) == ([0, 1], 2)


def test_default_collate_stacks_tensors_by_its_table(monkeypatch):
    table = _private.default_collate_functions()
    assert _private.is_default_stack(table[torch.Tensor])
    monkeypatch.setitem(table, torch.Tensor, lambda rows, **_: "ours")
    assert torch.utils.data.default_collate([torch.ones(1)]) == "ours"


def test_versions_show_edits_even_in_inference_mode():
    tensor = torch.ones(1)
    before = _private.version_of(tensor)
    with torch.inference_mode():
        tensor.add_(1)
        inference = torch.ones(1)
    assert _private.version_of(tensor) == before + 1
    assert _private.version_of(inference) != _private.version_of(inference)


def test_pytree_nodes():
    assert _private.is_pytree_node(Registered) and not _private.is_pytree_node(Holder)
    assert _private.pytree_children(Registered(1, 2)) == [1, 2]
    assert _private.pytree_rebuild(Registered(1, 2), [3, 4]).b == 4


@pytest.mark.filterwarnings("ignore:The ``compute`` method")
@pytest.mark.parametrize(
    ("make", "inputs"), [(MeanSquaredError, 2), (MaxMetric, 1), (CatMetric, 1)]
)
def test_merged_states_equal_one_metrics(make, inputs):
    whole, merged, states = make(), make(), []
    for data in torch.rand(3, inputs, 5):
        part = make()
        part.update(*data)
        whole.update(*data)
        states.append(part.metric_state)
    _private.set_merged_states(merged, states)
    _private.never_sync(merged)
    merged.distributed_available_fn = lambda: True  # a sync would now fail
    torch.testing.assert_close(merged.compute(), whole.compute())


def test_what_a_loop_tells_while_it_moves_a_batch():
    seen, patches = [], Patches()

    class Probe(L.Callback):
        def on_train_start(self, trainer, module):
            def move(batch, **_):
                fetcher = loops.active_fetcher(trainer)
                index, combined = loops.next_train_batch_index(trainer), fetcher.combined_loader
                seen.append(
                    (
                        index,
                        loops.running_hook(module) == "batch_to_device",
                        fetcher.fetched,
                        fetcher.batches,
                    )
                )
                assert loops.is_cycling(combined) and not loops.is_sequential(combined)
                return batch

            patches.set(trainer.strategy, "batch_to_device", move)

        def on_train_batch_end(self, trainer, *_):
            seen.append((loops.is_accumulating(trainer), logs.is_logging_step(trainer)))
            assert loops.is_fitting_without_validation(trainer.lightning_module)
            assert logs.callback_metrics(trainer) is trainer.callback_metrics
            assert logs.progress_bar_metrics(trainer) is trainer.progress_bar_metrics

    trainer = make_trainer(callbacks=[Probe()], accumulate_grad_batches=2, log_every_n_steps=2)
    with pytest.warns(UserWarning, match="no `val_dataloader`"):
        trainer.fit(Plain(), StatefulDataLoader(range(3)))
    assert seen[::2] == [(0, True, 1, []), (1, True, 2, []), (2, True, 3, [])]
    assert seen[1::2] == [(True, False), (False, False), (False, True)]
    assert not loops.skips_backward(trainer) and not loops.spawns_processes(trainer)
