import numpy as np
import pytest


@pytest.fixture
def even_sums(monkeypatch):
    """The interpreter multiplies with NumPy, whose float32 sums depend on a row's place on some CPUs."""
    monkeypatch.setattr(np, "matmul", lambda a, b, dtype: (a.astype(float) @ b.astype(float)).astype(dtype))
