import pytest

from examples import dense, penguins, seq2seq


def test_penguins_learns_every_task_and_prints_the_coverage(capsys):
    penguins.main()
    lines = capsys.readouterr().out.partition("Test set")[2].splitlines()
    rows = {line.split()[0]: line.split() for line in lines[3:] if line}
    floors = {"species": 0.9, "female": 0.9, "isotopes/nitrogen": 0.4, "isotopes/carbon": 0.4}
    assert all(float(rows[task][-1]) > floor for task, floor in floors.items())
    assert rows["species"][2] == "100.0%" != rows["female"][2]


@pytest.mark.parametrize("options", [[], ["--sentence-avg"]])
def test_seq2seq_returns_its_outputs_in_input_order(options, capsys):
    seq2seq.main(["--rows=6000", *options])
    # In any other order, next to none would match.
    assert int(capsys.readouterr().out.splitlines()[-1].split()[0]) > 60


def test_dense_learns_classes_depth_and_normals():
    scores = dense.main(["--images=256", "--epochs=6"])
    assert scores["test/dice/iou"] > 0.7 and scores["test/classes/accuracy"] > 0.9
    assert scores["test/depth/mae"] < 0.35 and scores["test/normals/degrees"] < 15
