import pytest
import torch
import torchvision
from hypothesis import given, settings
from hypothesis import strategies as st
from reference import random_boxes
from torchvision.models.detection._utils import Matcher as StockMatcher

from fastrpn import AnchorGenerator, GroundTruth, Matcher
from fastrpn.ops.grid import AnchorGrid


def make_grid(height, width, strides=(4, 8, 16, 32, 64), sizes=(32, 64, 128, 256, 512), jitter=0.0):
    templates = AnchorGenerator(sizes).templates
    levels = [n for s in strides for n in (-(-height // s), -(-width // s), s, s)]
    return AnchorGrid(templates + jitter * torch.rand_like(templates), levels)


def listed_anchors(grid):
    anchors = []
    for level, templates in enumerate(grid.templates):
        height, width, stride_y, stride_x = grid.levels[4 * level : 4 * level + 4]
        y, x = torch.meshgrid(torch.arange(height) * stride_y, torch.arange(width) * stride_x, indexing="ij")
        anchors.append((torch.stack([x, y, x, y], -1).view(-1, 1, 4) + templates).view(-1, 4))
    return torch.cat(anchors)


def dense_match(boxes, anchors, high=0.7, low=0.3, best_anchor=True):
    """torchvision's matcher, less the boxes that overlap no anchor."""
    iou = torchvision.ops.box_iou(boxes, anchors)
    (seen,) = torch.where(iou.amax(1) > 0)
    if not len(seen):
        return torch.full((len(anchors),), -1 if low > 0 or not len(boxes) else -2)
    matched = StockMatcher(high, low, best_anchor)(iou[seen])
    return torch.where(matched >= 0, seen[matched.clamp(min=0)], matched)


def run(matcher, grid, targets, device, bounds=None):
    grid = AnchorGrid(grid.templates.to(device), grid.levels)
    labels, index = matcher.match(grid, GroundTruth.of(targets, len(targets), torch.device(device)), bounds)
    return torch.where(labels == 1, index, labels - 1).cpu()


def check(grid, boxes, device, high=0.7, low=0.3, best_anchor=True):
    ours = run(Matcher(high, low, best_anchor), grid, [{"boxes": some} for some in boxes], device)
    for row, some in zip(ours, boxes, strict=True):
        assert torch.equal(row, dense_match(some, listed_anchors(grid), high, low, best_anchor))
    return ours


CASES = {
    "seed": st.integers(0, 2**31),
    "thresholds": st.sampled_from([(0.7, 0.3), (0.5, 0.5), (0.4, 0.1), (0.9, 0.0), (0.9, 0.8)]),
    "best_anchor": st.booleans(),
    "whole_pixels": st.booleans(),
    "jitter": st.sampled_from([0.0, 1.0]),
}


def random_case(device, height, width, most, seed, thresholds, best_anchor, whole_pixels, jitter, **grid):
    torch.manual_seed(seed)
    boxes = [random_boxes(int(torch.randint(most, ())), height + 30, width + 30, 1.1, 600) - 15 for _ in range(2)]
    boxes = [some.round() if whole_pixels else some for some in boxes]
    check(make_grid(height, width, jitter=jitter, **grid), boxes, device, *thresholds, best_anchor)


@settings(max_examples=8)
@given(case=st.fixed_dictionaries(CASES))
def test_every_body_equals_torchvision(body, case):
    random_case(body, 40, 52, 6, **case, strides=(8, 16), sizes=(16, 48))


@settings(max_examples=60)
@given(height=st.integers(16, 300), width=st.integers(16, 300), case=st.fixed_dictionaries(CASES))
def test_equals_torchvision_on_a_pyramid(device, height, width, case):
    random_case(device, height, width, 60, **case)


def test_crowded_image(device):
    """The plain rule in runs of rows stands in for torchvision, whose matrix would take gigabytes."""
    grid, boxes = make_grid(800, 1344), random_boxes(500, 800, 1344, 4)
    anchors = listed_anchors(grid)
    best, owner, recruited = torch.zeros(len(anchors)), torch.zeros(len(anchors), dtype=torch.int64), False
    for number, box in enumerate(boxes):
        (iou,) = torchvision.ops.box_iou(box[None], anchors)
        owner[iou > best] = number
        best, recruited = torch.maximum(best, iou), recruited | (iou == iou.max())
    expected = torch.where(recruited | (best >= 0.7), owner, torch.where(best < 0.3, -1, -2))
    assert torch.equal(run(Matcher(0.7, 0.3, True), grid, [{"boxes": boxes}], device)[0], expected)


def test_small_box_keeps_all_its_ties(body):
    ours = check(make_grid(64, 64), [torch.tensor([[25.3, 27.7, 35.3, 37.7]])], body)
    assert (ours >= 0).sum() > 10


def test_box_outside_every_anchor_recruits_none(body):
    ours = check(make_grid(64, 64), [torch.tensor([[5000.0, 5000, 5010, 5010]])], body)
    assert (ours == -1).all()


def test_ignore_region_spares_negatives_only(body):
    grid = make_grid(512, 512, strides=(16, 64), sizes=(32, 256))
    anchors, box, region = (
        listed_anchors(grid),
        torch.tensor([[200.0, 200, 240, 240]]),
        torch.tensor([[50.0, 50, 450, 450]]),
    )
    shared = (anchors[:, 2:].clamp(50, 450) - anchors[:, :2].clamp(50, 450)).prod(1)
    expected = dense_match(box, anchors)
    spared = torch.where((expected == -1) & (shared > torchvision.ops.box_area(anchors) / 2), -2, expected)
    ours = run(Matcher(0.7, 0.3, True), grid, [{"boxes": box, "ignore_boxes": region}, {"boxes": box}], body)
    assert torch.equal(ours, torch.stack([spared, expected]))
    assert (spared == 0).any() and (spared != expected).any()


@pytest.mark.parametrize("clobber", [False, True])
def test_bounds_and_clobber(body, clobber):
    grid, boxes = make_grid(96, 96, strides=(8,), sizes=((16, 40),)), random_boxes(6, 96, 96)
    anchors, bounds = listed_anchors(grid), torch.tensor([[0.0, 0, 80, 64]])
    inside = (anchors[:, :2] >= 0).all(1) & (anchors[:, 2] < 80) & (anchors[:, 3] < 64)
    matched = dense_match(boxes, anchors[inside])
    if clobber:
        matched[torchvision.ops.box_iou(boxes, anchors[inside]).amax(0) < 0.3] = -1
    expected = torch.full((len(anchors),), -2).masked_scatter(inside, matched)
    assert torch.equal(
        run(Matcher(0.7, 0.3, True, clobber), grid, [{"boxes": boxes}], body, bounds.to(body))[0], expected
    )


@pytest.mark.parametrize("best_anchor", [False, True])
def test_matcher_on_a_matrix(best_anchor):
    iou = (torch.rand(4, 500) ** 4 * 10).round() / 10
    assert torch.equal(Matcher(0.7, 0.3, best_anchor)(iou), StockMatcher(0.7, 0.3, best_anchor)(iou))
    assert Matcher()(torch.zeros(0, 3)).tolist() == [-1, -1, -1]


def test_five_thousand_boxes_on_a_large_image(device):
    """The dense matrix would hold five billion entries, so some of its rows and columns stand in for it."""
    grid, boxes = make_grid(2048, 2048), random_boxes(5000, 2048, 2048, 4, 200)
    anchors, matched = listed_anchors(grid), run(Matcher(0.7, 0.3, True), grid, [{"boxes": boxes}], device)[0]
    for iou in torchvision.ops.box_iou(boxes[:10], anchors):
        assert (matched[iou == iou.max()] >= 0).all()
    some = torch.randint(len(anchors), (3000,))
    best, owner = torchvision.ops.box_iou(boxes, anchors[some]).max(0)
    positive = (best >= 0.7) | (matched[some] >= 0)
    assert torch.equal(matched[some], torch.where(positive, owner, torch.where(best < 0.3, -1, -2)))
