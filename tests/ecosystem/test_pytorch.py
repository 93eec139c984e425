"""Runs both sides of each row of the PyTorch table in docs/porting.md. It needs torch."""

import pathlib
import re

import numpy as np
import pytest

import gradtx
from tests.support import assert_close, random_tree, scan

PAGE = (pathlib.Path(__file__).parents[2] / "docs/porting.md").read_text()
ROWS = re.findall(r"^\| `(.*?)` \| `(.*?)` \|", PAGE.partition("## From PyTorch")[2], re.MULTILINE)


@pytest.mark.parametrize(("theirs", "ours"), ROWS)
def test_same_trajectory(theirs, ours, x64):
    torch = pytest.importorskip("torch")
    start, stream = random_tree((20,), "float64"), random_tree((20,), "float64", 1, steps=50)
    param = torch.tensor(np.array(start))
    names = vars(torch.optim) | vars(torch.optim.lr_scheduler) | {"p": [param], "lr": 0.05}
    made = eval(theirs, names)
    optimizer, scheduler = (made.optimizer, made) if hasattr(made, "optimizer") else (made, None)
    for grad in np.array(stream):
        param.grad = torch.tensor(grad)
        optimizer.step()
        if scheduler:
            scheduler.step()
    tx = eval(ours, vars(gradtx) | {"lr": 0.05})
    assert_close(scan(tx, start, stream)[0], param.numpy(), 1e-7)
