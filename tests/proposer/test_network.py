from collections import OrderedDict

import pytest
import timm
import torch
from reference import gradients, random_boxes
from torchvision.ops.feature_pyramid_network import FeaturePyramidNetwork, LastLevelMaxPool

from fastrpn import InputError, RegionProposalNetwork
from fastrpn.proposer.backbone import Backbone, find_size_option
from fastrpn.proposer.neck import FeaturePyramid
from fastrpn.proposer.network import Architecture, ProposalNetwork


@pytest.mark.parametrize("budget", [4, 40, 10**6])
def test_lazy_pyramid_equals_torchvisions(device, budget):
    ours, stock = FeaturePyramid([3, 5, 7], 16, 1), FeaturePyramidNetwork([3, 5, 7], 16, LastLevelMaxPool())
    for mine, theirs in zip(ours.parameters(), stock.parameters(), strict=True):
        theirs.data.copy_(mine.data.add_(0.1))
    rpn = RegionProposalNetwork(16, sizes=(8, 16, 32, 64), batch_size_per_image=budget)
    for module in (ours, stock, rpn):
        module.to(device, torch.float64)
    shapes = [(2, 3, 40, 52), (2, 5, 20, 26), (2, 7, 10, 13)]
    maps = OrderedDict((str(s), torch.randn(s, dtype=torch.float64, device=device, requires_grad=True)) for s in shapes)
    images, targets = torch.zeros(2, 3, 160, 208), [{"boxes": random_boxes(n, 160, 208, 8)} for n in (6, 1)]
    results = []
    for neck, features in ((ours, ours(list(maps.values()))), (stock, stock(maps))):
        torch.manual_seed(1)
        boxes, losses = rpn(images, features, targets)
        results.append((boxes, losses, gradients(losses, neck, maps)))
    torch.testing.assert_close(*results, atol=1e-9, rtol=0)


@pytest.mark.parametrize("name", ["test_efficientnet", "test_convnext", "test_vit", "swin_tiny_patch4_window7_224"])
@pytest.mark.parametrize("strides", [(4, 8, 16, 32, 64), (16,)])
@torch.no_grad()
def test_timm_families(name, strides):
    architecture = Architecture(name, find_size_option(name), 16, strides, tuple((8 * s,) for s in strides))
    features = ProposalNetwork(architecture).eval().features(torch.rand(1, 3, 100, 190), torch.tensor([[100, 190]]))
    assert [level.shape[1:] for level in features.detached()] == [(16, 128 // s, 192 // s) for s in strides]


@pytest.mark.parametrize("name", ["resnet81", "hf-hub:timm/resnet18.a1_in1k"])
def test_unknown_backbone(name):
    with pytest.raises(InputError, match=r"no model.*Try .*net"):
        ProposalNetwork(Architecture(name))


def test_backbone_trains_as_timms_does():
    ours, stock = Backbone("resnet10t", (4, 8)).eval(), timm.create_model("resnet10t", features_only=True).eval()
    stock.load_state_dict(ours.body.state_dict(), strict=False)
    images, own = torch.rand(2, 3, 256, 320), dict(ours.body.named_parameters())
    found = torch.autograd.grad(ours(images)[1].square().sum(), list(own.values()))
    expected = torch.autograd.grad(stock(images)[2].square().sum(), list(map(stock.get_parameter, own)))
    assert all((one - other).norm() <= 1e-3 * other.norm() for one, other in zip(found, expected, strict=True))
    assert not torch.equal(ours(images)[1], stock(images)[2])  # it did take its own way


def test_a_stem_with_a_strided_shortcut_trains_on_channels_last():
    backbone, images, found = Backbone("repvgg_a0", (4,)).eval(), torch.rand(2, 3, 128, 128), []
    for batch in (images.contiguous(memory_format=torch.channels_last), images.double()):
        loss = backbone.to(batch.dtype)(batch)[0].square().sum()
        found.append(torch.autograd.grad(loss, backbone.body.stem.conv_1x1.conv.weight)[0])
    assert (found[0] - found[1]).norm() <= 1e-3 * found[1].norm()
