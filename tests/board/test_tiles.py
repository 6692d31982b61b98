import numpy as np
import pytest
import torch

from conceptwatch.board.tiles import Scene, to_picture
from conceptwatch.concepts.crops import crop
from conceptwatch.sampling.colours import colours_of, three_channels


@pytest.mark.parametrize("channels", [1, 2, 3, 9])
def test_heat_and_outline_are_drawn_where_they_belong(channels):
    region, heat = torch.zeros(30, 60, dtype=torch.bool), torch.zeros(30, 60)
    region[10:20, 40:50], heat[2:6, 2:6], heat[24:28, 2:6] = True, 1, -1
    scene = Scene(three_channels(torch.full((channels, 30, 60), 0.5)), region)
    picture = np.asarray(scene.heatmap(heat)).astype(int)
    assert picture.shape == (160, 320, 3)
    positive, negative = picture[21, 21], picture[139, 21]
    assert positive[0] > positive[2] and negative[2] > negative[0]
    rows, columns = (picture == (0, 255, 170)).all(2).nonzero()
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (52, 107, 212, 267)


def test_a_blank_map_stays_blank():
    scene = Scene(torch.zeros(3, 8, 8), torch.zeros(8, 8, dtype=torch.bool))
    assert not np.asarray(scene.heatmap(torch.zeros(8, 8))).any()


@pytest.mark.parametrize(
    ("mean", "deviation"),
    [
        (0, 1),
        (0, 1 / 255),
        (0.5, 0.5),
        ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
        ((0.6, 0.3, 0.2), (0.01, 0.02, 0.05)),
    ],
)
def test_normalised_images_look_as_they_did(mean, deviation):
    photos = torch.rand(3, 3, 40, 40) * torch.tensor([1, 1, 0.3])[:, None, None, None]
    mean, deviation = (torch.tensor(each).reshape(-1, 1, 1) for each in (mean, deviation))
    images = (photos - mean) / deviation
    restored = colours_of(images)(images[2])
    torch.testing.assert_close(restored, photos[2], rtol=0, atol=0.01)


def test_a_crop_shows_where_the_heatmap_is_and_fades_the_rest():
    image, heat = torch.zeros(3, 60, 200), torch.zeros(60, 200)
    image[2], image[0, 40:50, 150:160], heat[40:50, 150:160] = 1, 1, 1
    picture = np.asarray(to_picture(crop(image, heat)))
    assert tuple(picture[80, 80]) == (255, 0, 255) and picture[0, -1, 2] < 128
    assert crop(image, 0 * heat).max() < 128


def test_bands_choose_the_channels_that_are_shown():
    images = list(torch.rand(2, 5, 8, 8))
    chosen = [image[[3, 2, 0]] for image in images]
    assert torch.equal(colours_of(images, (3, 2, 0))(images[0]), colours_of(chosen)(chosen[0]))
