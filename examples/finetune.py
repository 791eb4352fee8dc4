"""Fine-tuning a causal language model on prompts and answers of uneven length.

Only the answers are labelled, so batches have very different counts, and Lightning's accumulation
gives a wrong gradient. One callback mends it, and the module is the same with and without.
"""

import argparse
import random

import lightning as L
import torch
from torch.nn.utils import parameters_to_vector
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, AutoTokenizer

from lightning_devmove import ExactLoss

BATCH_SIZE, ACCUMULATION = 2, 4


class FineTuner(L.LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        return self.model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=5e-5)


def make_rows(tokenizer, count, seed):
    """Most answers are one word. Some are a long list."""
    draw, rows = random.Random(seed), []
    for _ in range(count):
        first, second = draw.sample(range(1, 50), 2)
        if draw.random() < 0.25:
            numbers = range(first, first + draw.randint(8, 16))
            prompt, answer = f"Count from {first} to {numbers[-1]}.", ", ".join(map(str, numbers))
        else:
            prompt, answer = f"Is {first} more than {second}?", "Yes" if first > second else "No"
        asked = tokenizer(f"Question: {prompt}\nAnswer:").input_ids
        answered = [*tokenizer(f" {answer}").input_ids, tokenizer.eos_token_id]
        rows.append((torch.tensor(asked + answered), torch.tensor([-100] * len(asked) + answered)))
    return rows


def collate(rows):
    ids, labels = zip(*rows)
    return {
        "input_ids": pad_sequence(ids, batch_first=True),
        "attention_mask": pad_sequence([torch.ones_like(row) for row in ids], batch_first=True),
        "labels": pad_sequence(labels, batch_first=True, padding_value=-100),
    }


class TakeGradient(L.Callback):
    """Takes the gradient away before the optimizer sees it, so that the weights stay."""

    def on_before_optimizer_step(self, trainer, pl_module, optimizer):
        self.gradient = parameters_to_vector(p.grad for p in pl_module.parameters()).cpu()
        optimizer.zero_grad()


def make_trainer(options, callbacks, **settings):
    return L.Trainer(
        accelerator=options.accelerator,
        devices=1,
        accumulate_grad_batches=ACCUMULATION,
        callbacks=callbacks,
        logger=False,
        enable_checkpointing=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
        **settings,
    )


def compare_first_gradients(module, rows, options):
    rows = rows[: BATCH_SIZE * ACCUMULATION]
    loss = module.model(**collate(rows)).loss
    true = parameters_to_vector(torch.autograd.grad(loss, list(module.parameters())))
    loader = DataLoader(rows, BATCH_SIZE, collate_fn=collate)
    print("The first step's gradient error, relative to one big batch:")
    for name, callbacks in (("without", []), ("with", [ExactLoss("labels", shift=1)])):
        taken = TakeGradient()
        settings = {"max_steps": 1, "limit_val_batches": 0, "enable_progress_bar": False}
        make_trainer(options, [*callbacks, taken], **settings).fit(module, loader, loader)
        print(f"  {name} ExactLoss: {(taken.gradient - true).norm() / true.norm():.2g}")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=5, help="of training, after the comparison")
    parser.add_argument("--accelerator", default="auto")
    options = parser.parse_args(arguments)

    tokenizer = AutoTokenizer.from_pretrained(options.model)
    module = FineTuner(AutoModelForCausalLM.from_pretrained(options.model).train())
    for part in module.modules():
        if isinstance(part, torch.nn.Dropout):
            part.p = 0.0  # or no two gradients could be compared
    train = make_rows(tokenizer, BATCH_SIZE * ACCUMULATION * max(1, options.steps), seed=0)
    compare_first_gradients(module, train, options)
    if not options.steps:
        return

    val = DataLoader(make_rows(tokenizer, 16, seed=1), BATCH_SIZE, collate_fn=collate)
    trainer = make_trainer(options, [ExactLoss("labels", shift=1)], max_epochs=1)
    (before,) = trainer.validate(module, val, verbose=False)
    trainer.fit(module, DataLoader(train, BATCH_SIZE, collate_fn=collate), val)
    after = trainer.callback_metrics["val/exact_loss"]
    print(f"Validation loss per answer token: {before['val/exact_loss']:.3f}, then {after:.3f}")


if __name__ == "__main__":
    main()
