import torch

from fastrpn.drawing import draw_boxes


def test_boxes_are_drawn_where_they_are_on_a_copy():
    image = torch.zeros(3, 100, 200, dtype=torch.uint8)
    boxes = torch.tensor([[40.0, 20, 120, 80]])
    assert draw_boxes(image, boxes, color="red").getchannel("R").point(lambda v: v == 255).getbbox() == (
        40,
        20,
        120,
        80,
    )
    assert not image.any()


def test_odd_boxes_and_scores():
    boxes = torch.tensor([[5.0, 5, 5, 5], [-50, -50, 900, 900], [29, 0, 30, 1]])
    assert draw_boxes(torch.rand(3, 20, 30), boxes, torch.rand(3), max_labels=2).size == (30, 20)
    assert draw_boxes(torch.rand(3, 20, 30), boxes[:0], torch.rand(0)).size == (30, 20)
