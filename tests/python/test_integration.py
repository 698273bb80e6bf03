"""The public tools that a framework's integration is built on."""

import random

import batchfit
import numpy as np
import pytest
import torch
from batchfit.integration import Cutter, SavedModules, SavedRandomness, replacing
from support import random_bits


def test_a_cutter_gives_views_or_copies_and_refuses_what_is_not_there():
    batch = {"rows": torch.zeros(4, 3), "names": list("abcd")}
    cutter = Cutter(batch)
    assert (cutter.samples, cutter.size, cutter.cut(1, 2)["names"]) == (4, 12, ["b", "c"])
    cutter.cut(0, 1, copy=True)["rows"].add_(1)
    cutter.cut(3, 1)["rows"].add_(1)
    assert batch["rows"][:, 0].tolist() == [0, 0, 0, 1]
    for first, count in ((3, 2), (-1, 2), (1, 0)):
        with pytest.raises(IndexError, match="out of 4"):
            cutter.cut(first, count)
    with pytest.raises(batchfit.BatchError, match="unclear"):
        Cutter((torch.zeros(2), list("abc")))


def test_modules_are_saved_where_memory_is_not_short(memory):
    saved, norm = SavedModules(), torch.nn.BatchNorm1d(1000)
    with memory.room(0):
        saved.save([norm])
        norm.eval().running_var.zero_()
        saved.restore()
    assert norm.training and norm.running_var.sum() == 1000
    saved.release()
    norm.running_var.zero_()
    saved.restore()
    assert norm.running_var.sum() == 0


def test_every_global_generator_is_restored():
    saved, before = SavedRandomness(), random_bits()
    saved.save([torch.device("cpu")])
    torch.rand(1), random.random(), np.random.rand()
    saved.restore()
    assert random_bits() == before


def test_replaced_attributes_come_back_after_an_error():
    layer = torch.nn.Identity()
    with pytest.raises(KeyError), replacing(layer, forward={}.__getitem__, training=False):
        layer(1)
    assert layer(1) == 1 and layer.training
