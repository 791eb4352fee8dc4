import pytest

pytest.importorskip("torchjd")

from ..models import assert_same_weights
from ..test_aggregation import A, S, fit, make, name_of, train_plainly


@pytest.mark.parametrize("accumulation", [1, 4])
@pytest.mark.parametrize("kind", [A.UPGrad, S.DWA, S.UW, S.GeometricMean], ids=name_of)
def test_a_method_gives_one_big_batchs_weights(kind, accumulation):
    found = fit(make(kind), accumulation, accelerator="cuda")
    assert_same_weights(found.cpu(), train_plainly(kind), 1e-8)
