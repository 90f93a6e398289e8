"""Each public part against torchvision's, on a small input and a large one.

python benchmarks/parts.py [WORD...]    # only the rows whose name holds one of the words
"""

import sys
from functools import partial

import torch
import torchvision
from torchvision.models.detection import _utils
from torchvision.models.detection import rpn as stock

import fastrpn
from fastrpn import classic, ops
from fastrpn.benchmark.rpn import clustered_boxes, inference, random_boxes, rpn_inputs, standard_rpn, step
from fastrpn.benchmark.timing import Case, Setup, measure
from fastrpn.standard import FPN_SIZES, RATIOS

CPU = torch.device("cpu")
SIZES = {"small": (Setup(CPU, 224, 224, channels=64), 5, 100), "large": (Setup(CPU, 1111, 1777), 150, 300_000)}


def head_losses(head, features, every):
    maps = [level.detach().requires_grad_() for level in features.values()]
    return [some[::every].square().mean() for some in stock.concat_box_prediction_layers(*head(maps))]


def modules(setup, objects):
    images, features, targets = rpn_inputs(setup, 2, objects)
    maps, rpn = [level.detach() for level in features.values()], standard_rpn(setup.channels)
    generator, head = fastrpn.AnchorGenerator(FPN_SIZES, RATIOS), fastrpn.RPNHead(setup.channels, 3)
    yield Case("AnchorGenerator", partial(rpn.anchor_generator, images, maps), partial(generator, images, maps))
    yield Case("RPNHead", inference(setup, rpn.head, maps), inference(setup, head, maps))
    outputs = inference(setup, rpn.head, maps)()
    for name, every in (("a sampled loss", sum(level[0].numel() for level in outputs[0]) // 256), ("a dense loss", 1)):
        steps = (step(setup, partial(head_losses, one, features, every), one) for one in (rpn.head, head))
        yield Case(f"RPNHead, trained by {name}", *steps)
    yield Case(
        "RPNHead.flatten", partial(stock.concat_box_prediction_layers, *outputs), partial(head.flatten, *outputs)
    )
    iou = torchvision.ops.box_iou(targets[0]["boxes"], generator(images, maps)[0])
    for rule in (False, True):
        matchers = _utils.Matcher(0.7, 0.3, rule), fastrpn.Matcher(0.7, 0.3, rule)
        yield Case("Matcher" + ", best-anchor rule" * rule, *(partial(matcher, iou) for matcher in matchers))
    labels = torch.stack([found.labels for found in fastrpn.accelerate(rpn).match(images, maps, targets)]).float()
    peer = partial(_utils.BalancedPositiveNegativeSampler(256, 0.5), list(labels))
    yield Case("BalancedSampler", peer, partial(fastrpn.BalancedSampler(), labels))


def functions(setup, objects, count):
    boxes, others, few = (random_boxes(number, setup) for number in (count, count, objects))
    deltas, peer, coder = torch.randn(count, 4), _utils.BoxCoder((10, 10, 5, 5)), fastrpn.BoxCoder((10, 10, 5, 5))
    yield Case("BoxCoder.encode", partial(peer.encode_single, boxes, others), partial(coder.encode, boxes, others))
    yield Case("BoxCoder.decode", partial(peer.decode_single, deltas, boxes), partial(coder.decode, deltas, boxes))
    for name, inputs in (("box_area", [boxes]), ("box_iou", [few, boxes])):
        yield Case(f"ops.{name}", *(partial(getattr(home, name), *inputs) for home in (torchvision.ops, ops)))
    inputs = (*clustered_boxes(min(count, 30_000), setup), torch.randint(80, (min(count, 30_000),)), 0.5)
    yield Case("ops.batched_nms", partial(torchvision.ops.batched_nms, *inputs), partial(ops.batched_nms, *inputs))


def clip_each_corner(boxes, sizes):
    for own, (height, width) in zip(boxes, sizes, strict=True):
        for corner, side in enumerate((width, height, width, height)):
            own[:, corner::4].clamp_(0, side - 1)


def iou_with_padding(anchors, boxes):
    no_anchor, no_box = ((some[:, :2] == some[:, 2:]).all(1) for some in (anchors, boxes))
    return torchvision.ops.box_iou(anchors, boxes).masked_fill_(no_box, 0).masked_fill_(no_anchor[:, None], -1)


def classic_functions(setup, objects, count):
    """The peer is torchvision's function on corners that are already continuous, or plain torch where it has none."""
    boxes, others, few = (random_boxes(number, setup) for number in (count, count, objects))
    deltas, coder, size = torch.randn(count, 4), _utils.BoxCoder((1, 1, 1, 1)), (setup.height, setup.width)
    truth, scored = torch.cat([few, torch.ones(objects, 1)], 1)[None], clustered_boxes(min(count, 10_000), setup)
    clipping = others[None], torch.tensor([size])
    pairs = {
        "bbox_transform": (partial(coder.encode_single, boxes, others), (others, boxes)),
        "bbox_transform_inv": (partial(coder.decode_single, deltas, boxes), (boxes[None], deltas[None])),
        "clip_boxes": (partial(clip_each_corner, *clipping), clipping),
        "bbox_overlaps": (partial(torchvision.ops.box_iou, boxes, few), (boxes, few)),
        "bbox_overlaps_batch": (partial(iou_with_padding, boxes, few), (boxes, truth)),
        "nms": (partial(torchvision.ops.nms, *scored, 0.7), (torch.column_stack(scored), 0.7)),
    }
    for name, (peer, inputs) in pairs.items():
        yield Case(f"classic.{name}", peer, partial(getattr(classic, name), *inputs))


if __name__ == "__main__":
    torch.manual_seed(0)
    for size, (setup, objects, count) in SIZES.items():
        for cases in (
            modules(setup, objects),
            functions(setup, objects, count),
            classic_functions(setup, objects, count),
        ):
            for case in cases:
                if not sys.argv[1:] or any(word in case.name for word in sys.argv[1:]):
                    name, peer, ours, *_ = measure(case, CPU, rounds=3)
                    print(f"{name}, {size}: {ours:.3g} ms, {peer / ours:.1f}x of {peer:.3g}", flush=True)
