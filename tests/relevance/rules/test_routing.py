import pytest
import torch
from torch.nn import functional as F

from .probe import Probe, assert_jvp_is_transpose, signed


def paste_on_canvas(x):
    canvas = x.new_zeros(1, 4, 8, 8)
    canvas[:, :, 1:6, :6].copy_(x)
    return canvas


def overwrite_a_part(x):
    y = x.clone()
    earlier_view = y[:, 1:]
    y[:, 1] = x[:, 3].flip(-1)
    y[:, 2, 0] = 7.0
    return earlier_view


def assign_by_index(x):
    y = torch.zeros(3, 5, 6, dtype=x.dtype)
    y[torch.tensor([2, 0])] = x[0, :2]
    return y


MOVES = {
    "reshape": lambda x: x.reshape(2, -1, 3),
    "permute": lambda x: x.permute(0, 3, 1, 2).contiguous(),
    "slice": lambda x: x[:, 1::2, :3, -4:],
    "chunk and cat": lambda x: torch.cat(x.chunk(2, 1)[::-1], -1),
    "cat with itself and a constant": lambda x: torch.cat([x, torch.ones_like(x), x], 1),
    "cat along the batch": lambda x: torch.cat([x, x.flip(1)]),
    "stack": lambda x: torch.stack(x.unbind(2), 0),
    "expand": lambda x: x[:, :1].expand(2, 3, 5, 6),
    "unfold": lambda x: x.unfold(3, 3, 2),
    "unsqueeze in place": lambda x: x.clone().unsqueeze_(0),
    "detach": lambda x: x.detach() if not x.requires_grad else x,
    "repeat": lambda x: x.repeat(1, 2, 1, 1),
    "roll": lambda x: x.roll(2, 3),
    "constant padding": lambda x: F.pad(x, (1, 2, 0, -1), value=3.0),
    "reflection": lambda x: F.pad(x, (1, 2, 2, 1), mode="reflect"),
    "replication": lambda x: F.pad(x, (1, 2, 2, 1), mode="replicate"),
    "circular": lambda x: F.pad(x, (1, 2, 2, 1), mode="circular"),
    "nearest": lambda x: F.interpolate(x, (7, 13)),
    "pixel shuffle": lambda x: F.pixel_shuffle(x, 2),
    "max pool": lambda x: F.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "adaptive max pool": lambda x: F.adaptive_max_pool2d(x, 2),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "max over channels": lambda x: x.max(1).values,
    "amax": lambda x: x.amax((2, 3)),
    "top k": lambda x: x.flatten().topk(5).values,
    "boolean index": lambda x: x[x > 0],
    "where": lambda x: torch.where(x > 0, x, x.flip(1)),
    "masked fill": lambda x: x.masked_fill(x < 0, -torch.inf),
    "paste on a canvas": paste_on_canvas,
    "overwrite a part": overwrite_a_part,
    "assign by index": assign_by_index,
}


@pytest.mark.parametrize("rule", ["zplus", "gradient"])
@pytest.mark.parametrize("name", MOVES)
def test_relevance_returns_to_where_each_value_came_from(name, rule):
    x = signed(4, 5, 6)
    probe = Probe(MOVES[name], x, rule)
    batch = torch.rand(2, *probe.output.shape, dtype=torch.float64)
    for row, actual in zip(batch, probe.backward(batch), strict=True):
        torch.testing.assert_close(actual, torch.autograd.functional.vjp(MOVES[name], x, row)[1])
    if rule == "zplus":
        assert_jvp_is_transpose(probe, x)
