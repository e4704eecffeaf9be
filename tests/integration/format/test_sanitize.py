from types import SimpleNamespace

import numpy as np
import pytest
import torch

from graphlog.format.sanitize import sanitize


@pytest.mark.parametrize(
    ("value", "described"),
    [
        (
            SimpleNamespace(mask=torch.ones(2, 3)),
            {"": "<SimpleNamespace>", "mask": "<Tensor torch.float32 [2, 3]>"},
        ),
        (torch.bfloat16, "torch.bfloat16"),
        (np.int64(3), 3),
    ],
)
def test_a_value_of_torch_or_numpy_is_described(value, described):
    assert sanitize(value) == described
