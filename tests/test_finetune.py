import re

import pytest

from examples import finetune


def test_the_first_gradient_is_exact_only_with_the_callback(capsys, monkeypatch):
    load = finetune.AutoModelForCausalLM.from_pretrained
    try:
        model = load("distilbert/distilgpt2")
    except OSError:
        pytest.skip("distilgpt2 cannot be downloaded")
    # Its first layer will do, and is quicker.
    model.transformer.h, model.config.n_layer = model.transformer.h[:1], 1
    monkeypatch.setattr(finetune.AutoModelForCausalLM, "from_pretrained", lambda name: model)
    finetune.main(["--steps=1", "--accelerator=cpu"])
    printed = capsys.readouterr().out
    without, exact = map(float, re.findall(r"ExactLoss: (\S+)", printed))
    before, after = map(float, re.search(r"token: (\S+), then (\S+)", printed).groups())
    assert without > 0.1 and exact < 1e-4 and after < before
