"""Files for deployment: ONNX with standard operators only, or a checkpoint at half the size."""

import importlib.util
import os
from pathlib import Path

import torch

from fastrpn.errors import InputError
from fastrpn.files import atomic_write
from fastrpn.proposer.checkpoint import load_checkpoint, save_checkpoint
from fastrpn.proposer.foreign import BUILDERS
from fastrpn.proposer.loading import find_model
from fastrpn.proposer.network import ProposalNetwork
from fastrpn.proposer.predictor import with_budget


def export_onnx(
    network: ProposalNetwork, path: Path, top: int = 100, example: tuple[int, int, int] = (2, 256, 320)
) -> None:
    """Write a network on the CPU with free batch, height and width. `example` is the B, H and W to trace at."""
    if importlib.util.find_spec("onnxscript") is None:
        raise InputError("ONNX export needs fastrpn's onnx extra: pip install onnx onnxscript onnxruntime")
    batch, height, width = example
    program = torch.onnx.export(
        with_budget(network, top).eval(),
        (torch.zeros(batch, 3, height, width), torch.tensor([[height, width]] * batch)),
        input_names=["images", "sizes"],
        output_names=["boxes", "scores", "counts"],
        dynamic_shapes=({0: "batch", 2: "height", 3: "width"}, {0: torch.export.Dim.DYNAMIC}),
        dynamo=True,
        verbose=False,
    )
    assert program is not None
    program.model.metadata_props["size"] = str(network.architecture.size)
    if network.architecture.tile:
        program.model.metadata_props["tile"] = str(network.architecture.tile)
    for node in program.model.graph.all_nodes():
        node.metadata_props.clear()  # stack traces, with the exporting machine's paths
    with atomic_write(path) as file:
        file.write(program.model_proto.SerializeToString())


def export_model(model: str | os.PathLike[str] | None, out: Path, top: int = 100) -> None:
    """Write a trained model in the format that the suffix of `out` names."""
    if out.suffix.lower() not in (".onnx", ".safetensors"):
        raise InputError(f"The output must end in .onnx or .safetensors; got {out}.")
    if model in BUILDERS or (source := find_model(model)).suffix.lower() in (".pt", ".pth", ".ckpt"):
        raise InputError("Only models that fastrpn trained can be exported; torchvision exports its own detectors.")
    if out.exists() and out.samefile(source):
        raise InputError(f"{out} is the model itself; choose another name.")
    network, record, _ = load_checkpoint(source)
    if out.suffix.lower() == ".onnx":
        export_onnx(network, out, top)
    else:
        save_checkpoint(out, network, {**record, "log": record.get("log", [])[-1:]}, half=True)
