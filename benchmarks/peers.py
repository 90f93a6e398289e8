"""fastrpn against the fastest of several peers, on inputs far from the usual ones.

python benchmarks/peers.py network    # torchvision eager, channels-last and compiled; ONNX Runtime
python benchmarks/peers.py nms        # torchvision, ONNX Runtime, and OpenCV, lsnms and powerboxes if installed
"""

import argparse
import copy
import importlib.util
import io
import statistics
import time
import warnings
from functools import partial

import onnxruntime
import torch
import torchvision
from onnx import TensorProto, helper
from torchvision.models.detection.image_list import ImageList

import fastrpn
from fastrpn.benchmark.rpn import clustered_boxes, inference, rpn_inputs, rpn_step, standard_rpn
from fastrpn.benchmark.timing import Setup

CPU = torch.device("cpu")
# height, width, batch, channels, anchors a cell, head depth, boxes, bfloat16, threads
NETWORKS = [
    (224, 224, 1, 64, 3, 1, 0, False, 2),
    (224, 224, 16, 256, 3, 1, 5, False, 2),
    (333, 517, 1, 1024, 15, 1, 20, False, 2),
    (601, 799, 2, 128, 9, 2, 100, False, 2),
    (480, 640, 1, 256, 3, 1, 10, False, 1),
    (480, 640, 2, 256, 3, 1, 10, True, 2),
    (800, 1344, 1, 256, 3, 1, 7, True, 2),
    (224, 224, 2, 512, 9, 2, 20, False, 2),
    (320, 320, 1, 64, 3, 1, 5000, False, 2),
    (3000, 4000, 1, 64, 3, 1, 3, False, 2),
]


def milliseconds(function):
    function()
    function()  # a compiler may go to work again on the second call
    times, end = [], time.perf_counter() + 0.3
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times)


def compare(name, ours, peers):
    times, mine = {peer: milliseconds(function) for peer, function in peers.items()}, milliseconds(ours)
    listed = ", ".join(f"{peer} {ms:.4g}" for peer, ms in sorted(times.items(), key=lambda item: item[1]))
    print(f"{name}: {mine:.4g} ms, {min(times.values()) / mine:.1f}x the best of {listed}", flush=True)


def session(model):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 3
    options.add_session_config_entry("session.force_spinning_stop", "1")  # or it would slow whatever is timed next
    return onnxruntime.InferenceSession(model, options)


class TensorsOnly(torch.nn.Module):
    def __init__(self, rpn, images):
        super().__init__()
        self.rpn, self.images = rpn, images

    def forward(self, *levels):
        return self.rpn(ImageList(self.images.tensors, self.images.image_sizes), dict(enumerate(levels)))[0]


def in_onnx_runtime(rpn, images, features):
    levels, file = tuple(level.detach() for level in features.values()), io.BytesIO()
    torch.onnx.export(
        TensorsOnly(rpn, images).eval(), levels, file, input_names=[f"p{n}" for n in features], dynamo=False
    )
    feeds = {f"p{name}": level.numpy() for name, level in zip(features, levels, strict=True)}
    return partial(session(file.getvalue()).run, None, feeds)


def networks(compiled):
    for height, width, batch, channels, per_cell, depth, boxes, bfloat16, threads in NETWORKS:
        torch.set_num_threads(threads)
        setup, stock = Setup(CPU, height, width, batch, channels, bfloat16), standard_rpn(channels, per_cell, depth)
        fast = fastrpn.accelerate(copy.deepcopy(stock))
        plain, last = rpn_inputs(setup, batch, boxes), rpn_inputs(setup, batch, boxes, channels_last=True)
        name = f"{height}x{width}, batch {batch}, {channels} channels, {per_cell} anchors, depth {depth}"
        name += ", one thread" * (threads == 1) + ", bfloat16" * bfloat16
        peers = {"eager": inference(setup, stock.eval(), *plain), "channels-last": inference(setup, stock, *last)}
        if not bfloat16:
            peers["ONNX Runtime"] = in_onnx_runtime(stock, *plain[:2])
        if compiled:
            torch.compiler.reset()
            peers["compiled"] = inference(setup, torch.compile(stock), *last)
        compare(f"inference, {name}", inference(setup, fast.eval(), *plain), peers)
        peers = {"eager": rpn_step(setup, stock.train(), plain), "channels-last": rpn_step(setup, stock, last)}
        if compiled:
            peers["compiled"] = rpn_step(setup, torch.compile(stock), last)
        compare(f"training, {name}, {boxes} boxes", rpn_step(setup, fast.train(), plain), peers)


def nms_peers(boxes, scores, limit):
    corners, ranks, count = boxes.numpy(), scores.numpy(), limit or len(boxes)
    inputs = [helper.make_tensor_value_info(name, TensorProto.FLOAT, None) for name in ("boxes", "scores")]
    settings = [
        helper.make_tensor("most", TensorProto.INT64, [1], [count]),
        helper.make_tensor("iou", TensorProto.FLOAT, [1], [0.7]),
    ]
    node = helper.make_node("NonMaxSuppression", ["boxes", "scores", "most", "iou"], ["kept"])
    graph = helper.make_graph(
        [node], "nms", inputs, [helper.make_tensor_value_info("kept", TensorProto.INT64, None)], settings
    )
    model = helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 17)]).SerializeToString()
    peers = {}
    if len(boxes) <= 20_000:  # beyond, these quadratic ones take minutes
        peers["torchvision"] = partial(torchvision.ops.nms, boxes, scores, 0.7)
    if count <= 20_000:
        peers["ONNX Runtime"] = partial(session(model).run, None, {"boxes": corners[None], "scores": ranks[None, None]})
    if len(boxes) <= 20_000 and importlib.util.find_spec("cv2"):
        import cv2

        peers["OpenCV"] = partial(
            cv2.dnn.NMSBoxes, torchvision.ops.box_convert(boxes, "xyxy", "xywh").numpy(), ranks, 0, 0.7
        )
    if importlib.util.find_spec("lsnms"):
        import lsnms

        peers["lsnms"] = partial(lsnms.nms, corners.astype("float64") - corners.min(), ranks.astype("float64"), 0.7)
    if importlib.util.find_spec("powerboxes"):
        import powerboxes

        method = powerboxes.nms if len(boxes) < 1000 else powerboxes.rtree_nms
        peers["powerboxes"] = partial(method, corners, ranks.astype("float64"), 0.7, 0.0)
    return peers


def suppression():
    for count, limit in [
        (20, None),
        (200, None),
        (2000, None),
        (20_000, None),
        (20_000, 300),
        (200_000, None),
        (200_000, 300),
    ]:
        boxes, scores = clustered_boxes(count, Setup(CPU))
        if count > 20_000:  # an aerial mosaic: the same boxes, ten times as far apart
            boxes += 9 * boxes[:, :2].repeat(1, 2).div(64).floor() * 64
        ours = partial(fastrpn.ops.nms, boxes, scores, 0.7, limit)
        compare(f"NMS, {count:,} boxes, keeping {limit or 'all'}", ours, nms_peers(boxes, scores, limit))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", choices=["network", "nms"])
    parser.add_argument(
        "--no-compile", action="store_true", help="leave out torch.compile, which takes a minute or two a row"
    )
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.manual_seed(0)
    networks(not options.no_compile) if options.suite == "network" else suppression()
