import pytest


@pytest.fixture(scope="session")
def cuda():
    """The first card. Without one, the test is skipped."""
    import torch

    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    return torch.device("cuda", 0)
