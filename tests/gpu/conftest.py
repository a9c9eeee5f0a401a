import pytest


@pytest.fixture(scope="session")
def cuda():
    """The first card, or in a rehearsal the CPU. With neither, the test is skipped."""
    import torch

    from support.card import IS_REHEARSAL

    if IS_REHEARSAL:
        return torch.device("cpu")
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device("cuda", 0)


@pytest.fixture
def real_card(cuda):
    if cuda.type == "cpu":
        pytest.skip("needs a card")
