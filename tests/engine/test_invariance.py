"""The functions that the general backbone trusts, or replaces, to give a row the same bits in any batch."""

import pytest
import torch
import torch.nn.functional as F

from selfright.engine.planning.invariance import REPLACEMENTS, TRANSCENDENTALS, InvarianceAudit

NUMBERS = 6 * torch.randn(700, generator=torch.Generator().manual_seed(0))


def bits(function, numbers):
    return function(numbers).nan_to_num().tolist()


@pytest.mark.parametrize(
    "function", [*(getattr(torch, name) for name in TRANSCENDENTALS), *REPLACEMENTS.values()]
)
def test_a_number_gives_the_same_bits_in_a_vector_and_in_its_tail(function):
    whole = bits(function, NUMBERS)
    assert [each for part in NUMBERS.split(3) for each in bits(function, part)] == whole
    assert bits(function, NUMBERS[::2]) == whole[::2]


@pytest.mark.parametrize(
    ("original", "options"),
    [*((each, {}) for each in REPLACEMENTS), (F.gelu, {"approximate": "tanh"}), (F.softplus, {"beta": 2})],
)
def test_a_replacement_computes_the_same_function(original, options):
    numbers = torch.cat([NUMBERS, torch.tensor([-1e4, -100, 0, 100, 1e4])])
    torch.testing.assert_close(REPLACEMENTS[original](numbers, **options), original(numbers, **options))


@pytest.mark.parametrize(
    ("function", "varying"),
    [
        (lambda x: (x.pow(2).mean(-1, keepdim=True) + 1).rsqrt() * x, set()),
        (lambda x: x @ x.T, {"matmul"}),
        (lambda x: F.linear(x, x), {"linear"}),
        (lambda x: x.sum(0), {"sum"}),
        (lambda x: x**1.7, {"pow"}),
        (lambda x: 1.7**x, {"rpow"}),
        (lambda x: F.mish(x), {"mish"}),
    ],
)
def test_the_audit_names_what_may_vary(function, varying):
    with InvarianceAudit(set()) as audit:
        function(NUMBERS.view(7, 100))
    assert audit.varying == varying
