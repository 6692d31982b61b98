import pytest
import torch
from torch.nn.functional import pad

from conceptwatch.sampling.appearance import unpadded_bounds


@pytest.mark.parametrize(
    "sides", [(0, 0, 0, 0), (0, 9, 0, 0), (0, 9, 0, 5), (0, 0, 6, 7), (4, 4, 6, 6), (3, 0, 2, 0)]
)
def test_padding_of_any_colour_is_found(sides):
    colour = torch.randn(3, 1, 1)
    image = pad(torch.rand(3, 20, 30) - colour, sides) + colour
    assert unpadded_bounds([image])[0] == (sides[0], sides[2], sides[0] + 30, sides[2] + 20)


def test_a_plain_ground_and_a_white_sky_are_no_padding():
    plain, sky = torch.zeros(3, 20, 30), torch.rand(3, 20, 30)
    plain[:, 2:16, 9:28], sky[:, :6], sky[:, 6, 4:] = 1, 1, 1
    for image in (plain, sky, torch.zeros(3, 20, 30)):
        assert unpadded_bounds([image])[0] == (0, 0, 30, 20)
