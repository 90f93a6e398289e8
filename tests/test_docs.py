"""The code in the README and the docs runs, and so do the examples."""

import re
import runpy
import shutil
from pathlib import Path

import pytest
import timm
from PIL import Image

from fastrpn.cli import main

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]
}


@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_page(page, shapes, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(shapes, "my-set")
    Image.open(shapes / "images/val/val00.png").save("photo.jpg")
    code, names = "\n".join(BLOCKS[page]), {}
    if "model.onnx" in code:
        with pytest.raises(SystemExit, match="0"):
            main(["export", "--out", "model.onnx"])
    exec(code, names)
    assert "fastrpn" in code and len(names) > 2


@pytest.mark.parametrize(
    ("example", "options", "lines"),
    [("finetune_torchvision.py", ["--seeds", "1", "--size", "64"], 2), ("train_classic.py", [], 3)],
)
def test_example(example, options, lines, shapes, tmp_path, monkeypatch, capsys):
    create = timm.create_model
    monkeypatch.setattr(
        timm, "create_model", lambda name, **given: create("test_resnet", **given | {"pretrained": False})
    )
    monkeypatch.setattr("sys.argv", [example, str(shapes), "--steps", "2", *options])
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(ROOT / "examples" / example), run_name="__main__")
    assert capsys.readouterr().out.count("AR@100 ") == lines
