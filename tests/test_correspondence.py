import pytest

from experiments.correspondence import CLAIMS, Lab


@pytest.mark.parametrize(
    "number", [pytest.param(n, marks=[pytest.mark.slow] * (n in (1, 10, 12))) for n in range(1, 13)]
)
def test_the_claim_holds_and_its_control_does_not(number):
    parts, _ = CLAIMS[number][1](Lab(quick=True))
    assert parts
    for part in parts:
        assert part.holds, str(part)
        assert part.control_fails, str(part)
