"""How each call's and command's time and memory grow at ten times the usual input.

python benchmarks/scaling.py [WORD...]    # only the rows whose name holds one of the words
"""

import contextlib
import functools
import io
import json
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import torch
from PIL import Image

import fastrpn
from fastrpn import classic, cli
from fastrpn.benchmark.rpn import clustered_boxes, inference, random_boxes, rpn_inputs, rpn_step, standard_rpn
from fastrpn.benchmark.timing import Setup, peak_mb

CPU = torch.device("cpu")
SCRATCH = tempfile.TemporaryDirectory()
ROOT = Path(SCRATCH.name)


def of_pixels(factor):
    return Setup(CPU, round(640 * factor**0.5), round(960 * factor**0.5))


def infer(pixels):
    setup = of_pixels(pixels)
    return inference(setup, fastrpn.accelerate(standard_rpn(256)).eval(), *rpn_inputs(setup, 1))


def step(pixels=1, boxes=1, batch=1, refined=False):
    setup, parts = of_pixels(pixels), {"objective": fastrpn.QualityObjective(), "refiner": fastrpn.Refiner(256)}
    rpn = fastrpn.RegionProposalNetwork(256, **parts) if refined else fastrpn.accelerate(standard_rpn(256))
    return rpn_step(setup, rpn, rpn_inputs(setup, batch, 500 * boxes))


def classic_step(pixels=1, boxes=1):
    setup, rpn, second = of_pixels(pixels), classic.RPN(512), classic.ProposalTargetLayer(2)
    features, info = torch.randn(1, 512, setup.height // 16, setup.width // 16), [[setup.height, setup.width, 1.0]]
    truth = torch.cat([random_boxes(50 * boxes, setup), torch.ones(50 * boxes, 1)], 1)[None]

    def run():
        rois, *losses = rpn(features, torch.tensor(info), truth)
        return second(rois, truth), sum(losses).backward()

    return run


def write_photo(path, height=480, width=640, seed=0):
    path.parent.mkdir(parents=True, exist_ok=True)
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 16, width // 16, 3), np.uint8)
    Image.fromarray(coarse).resize((width, height)).save(path, quality=90)
    return path


@functools.cache
def write_set(count):
    """Photos in folders of 20 whose names repeat, as video frames do, labelled in all three formats."""
    root, images, annotations = ROOT / f"set{count}", [], []
    for index in range(count):
        stem, boxes = f"clip{index // 20}/{index % 20}", random_boxes(10, Setup(CPU, 480, 640)).round().numpy()
        write_photo(root / f"images/{stem}.jpg", seed=index)
        xywh = np.hstack([boxes[:, :2], boxes[:, 2:] - boxes[:, :2]])
        images.append({"id": index, "file_name": f"{stem}.jpg", "height": 480, "width": 640})
        annotations += [{"image_id": index, "bbox": box} for box in xywh.tolist()]
        rows = np.hstack([xywh[:, :2] + xywh[:, 2:] / 2, xywh[:, 2:]]) / [640, 480, 640, 480]
        tags = "<object><bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox></object>"
        for name, text in (
            (f"labels/{stem}.txt", "".join("0 {} {} {} {}\n".format(*row) for row in rows)),
            (f"Annotations/{stem}.xml", f"<annotation>{''.join(tags.format(*box) for box in boxes)}</annotation>"),
        ):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_text(text)
    (root / "instances.json").write_text(json.dumps({"images": images, "annotations": annotations}))
    found = [{**each, "score": rank / 10} for each in annotations for rank in range(10)]
    (ROOT / f"results{count}.json").write_text(json.dumps(found))
    return root


def command(*words):
    def run():
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
            try:
                cli.main([str(word) for word in words])
            except SystemExit as end:
                if end.code:
                    raise

    return run


def large_photo(pixels):
    return write_photo(ROOT / "large.jpg", round(950 * pixels**0.5), round(1270 * pixels**0.5))


JOBS = {
    "Inference, 640x960": infer,
    "Training step, 640x960": lambda n: step(pixels=n),
    "Training step, 500 boxes": lambda n: step(boxes=n),
    "Training step, batch 1": lambda n: step(batch=n),
    "Refined training step, 500 boxes": lambda n: step(boxes=n, refined=True),
    "Classic training step and rois, 640x960": lambda n: classic_step(pixels=n),
    "Classic training step and rois, 50 boxes": lambda n: classic_step(boxes=n),
    "NMS, 20,000 boxes": lambda n: partial(fastrpn.ops.nms, *clustered_boxes(20_000 * n, of_pixels(n)), 0.7),
    **{
        f"`read_dataset`, {kind.upper()}, 400 images": lambda n, kind=kind: partial(
            fastrpn.read_dataset, write_set(400 * n), format=kind
        )
        for kind in ("coco", "voc", "yolo")
    },
    "`propose --out --draw`, 20 images": lambda n: command(
        "propose", *write_set(20 * n).rglob("*.jpg"), "--out", ROOT / "found.json", "--draw", ROOT / "drawn"
    ),
    "`propose`, 8 photos of 1.2 megapixels": lambda n: command(
        "propose", *(large_photo(n).rename(ROOT / f"large{copy}.jpg") for copy in range(8))
    ),
    "`propose --tile 512`, 1.2 megapixels": lambda n: command("propose", large_photo(n), "--tile", 512),
    "`propose --top 1000`": lambda n: command("propose", large_photo(1), "--top", 1000 * n, "--out", ROOT / "all.json"),
    "`inspect --report`, 400 images": lambda n: command("inspect", write_set(400 * n), "--report", ROOT / "page.html"),
    "`eval`, 20 images": lambda n: command("eval", write_set(20 * n), "--split", "all"),
    "`eval --results`, 400 images": lambda n: command(
        "eval", write_set(400 * n), "--split", "all", "--results", ROOT / f"results{400 * n}.json"
    ),
    "`train --steps 8`, 100 images": lambda n: command(
        "train", write_set(100 * n), "--out", ROOT / "run", "--steps", 8, "--no-pretrained", "--overwrite"
    ),
}


def cost(job):
    """Seconds and peak megabytes of one call. A short one is timed again, with its memory already mapped."""
    start = time.perf_counter()
    megabytes = peak_mb(job, CPU)
    if time.perf_counter() - start < 3:
        start = time.perf_counter()
        job()
    return time.perf_counter() - start, megabytes


if __name__ == "__main__":
    torch.manual_seed(0)
    for name, make in JOBS.items():
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            (usual := make(1))()
            (seconds, megabytes), (more_seconds, more_megabytes) = cost(usual), cost(make(10))
            times = f"{seconds:.3g}, {more_seconds:.3g} s ({more_seconds / seconds:.1f}x)"
            print(f"{name}: {times}; {megabytes:.0f}, {more_megabytes:.0f} MB", flush=True)
