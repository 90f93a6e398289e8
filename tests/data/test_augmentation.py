import numpy as np
import pytest
import torch

from fastrpn.data.augmentation import AUGMENTATIONS, Source, colour_change, make_view, recolour


@pytest.mark.parametrize("name", AUGMENTATIONS)
def test_boxes_follow_their_pixels(name):
    image = torch.zeros(3, 100, 160, dtype=torch.uint8)
    image[0, 20:60, 30:90] = image[1, 70:90, 100:150] = 255
    source = Source(image, torch.tensor([[30.0, 20, 90, 60]]), torch.tensor([[100.0, 70, 150, 90]]), 0.8)
    y, x = torch.meshgrid(torch.arange(96) + 0.5, torch.arange(128) + 0.5, indexing="ij")

    def covered(boxes, slack):
        x1, y1, x2, y2 = boxes.T[..., None, None]
        return ((x > x1 - slack) & (x < x2 + slack) & (y > y1 - slack) & (y < y2 + slack)).any(0)

    for seed in range(40):
        view, target = make_view(source, lambda: source, (96, 128), AUGMENTATIONS[name], np.random.default_rng(seed))
        assert (view[..., 0][covered(target["boxes"], -1.5)] > 200).all()
        assert covered(torch.cat(list(target.values())), 1.5)[view.amax(2) > 200].all()


def test_no_colour_change_is_the_identity():
    images = torch.randint(256, (1, 4, 5, 3), dtype=torch.uint8)
    unchanged = recolour(images, colour_change(0, np.random.default_rng(0))[None])
    torch.testing.assert_close(unchanged, images.permute(0, 3, 1, 2) / 255)
