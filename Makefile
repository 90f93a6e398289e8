PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: demo test lint gpu

demo: $(READY)
	$(BIN)/fastrpn propose --top 5 --max-overlap 0.3 --draw out \
		"$$($(BIN)/python -c 'import matplotlib; print(matplotlib.get_data_path())')/sample_data/grace_hopper.jpg"

test: $(READY)
	$(BIN)/python -m pytest -q

# The tests that take a device, and the benchmark, on a CUDA card.
gpu: $(READY)
	$(BIN)/python -c 'import torch; assert torch.cuda.is_available(), "no CUDA device"'
	$(BIN)/python -m pytest -q -k "cuda or triton"
	for batch in 2 8; do for precision in "" --bfloat16; do \
		$(BIN)/fastrpn bench network --device cuda --batch $$batch $$precision || exit; done; done

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

$(READY): pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --editable ".[dev]"
	touch $@
