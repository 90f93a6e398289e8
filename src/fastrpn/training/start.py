"""`train`: reads the data, starts or resumes a run, and hands over to the loop."""

import hashlib
import os
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from fastrpn.data import Sample, describe_duplicates, find_duplicates, read_dataset, training_split
from fastrpn.data.splits import MOST_HELD_OUT
from fastrpn.errors import InputError
from fastrpn.files import StrPath
from fastrpn.proposer.predictor import check_sizes
from fastrpn.training.batches import Batches
from fastrpn.training.loop import Loop, Reporter
from fastrpn.training.processes import join_processes, reproducible
from fastrpn.training.recipes import equip_for_training, new_network
from fastrpn.training.run_folder import Record, RunFolder, restore_optimizer
from fastrpn.training.settings import Settings


def _read(data: Sequence[StrPath], reporter: Reporter, **reading: Any) -> tuple[list[Sample], list[Sample]]:
    training: list[Sample] = []
    validation: list[Sample] = []
    splits: dict[StrPath, tuple[list[Sample], list[Sample]]] = {}
    for path in data:
        if path not in splits:  # a set that is named again is drawn more often
            dataset = read_dataset(path, **reading)
            some, held_out, notes = training_split(dataset)
            splits[path] = some, held_out
            counts = f"{path}: {len(some)} training and {len(held_out)} validation images."
            for note in (counts, *dataset.notes, *notes):
                reporter.note(note)
        training += splits[path][0]
        validation += splits[path][1]
    return training, validation


def _checked_on(validation: list[Sample], reporter: Reporter) -> list[Sample]:
    """Each image once, and not so many that the checks outlast the training."""
    validation = list(dict.fromkeys(validation))
    if len(validation) <= MOST_HELD_OUT:
        return validation
    reporter.note(f"The run is checked on {MOST_HELD_OUT:,} of the validation images; `fastrpn eval` scores all.")
    return [validation[at * len(validation) // MOST_HELD_OUT] for at in range(MOST_HELD_OUT)]


def _digest(samples: Sequence[Sample]) -> str:
    digest = hashlib.sha256()
    for sample in samples:
        digest.update(
            repr((sample.path.name, sample.path.stat().st_size)).encode()
            + sample.boxes.numpy().tobytes()
            + sample.ignore_boxes.numpy().tobytes()
        )
    return digest.hexdigest()


def _check_resumable(record: Record, asked: dict[str, Any], data: str, processes: int) -> None:
    before, now = {**record.settings, "processes": record.processes}, {**asked, "processes": processes}
    if changed := [f"{name} was {before[name]}, not {value}" for name, value in now.items() if before[name] != value]:
        raise InputError(f"A run resumes with the settings it began with: {'; '.join(changed)}.")
    if record.data != data:
        raise InputError("The images or boxes have changed since this run began, so it cannot resume.")


def train(
    data: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    workers: int | None = None,
    format: str | None = None,
    voc_origin: int | None = None,
    reporter: Reporter | None = None,
    **options: Any,
) -> Record:
    """Train a proposer on one or more data sets into the folder `out`. `options` are fields of `Settings`."""
    options = {**options, "tile": None} if options.get("tile") == 0 else options
    settings, folder = Settings(**options), RunFolder(Path(out))
    check_sizes(settings.size, settings.tile)
    if resume and overwrite:
        raise InputError("Choose one of --resume and --overwrite.")
    with join_processes(device) as processes, reproducible(processes.device):
        leader, used = processes.rank == 0, processes.gather(folder.is_used())[0]
        reporter = reporter if reporter is not None and leader else Reporter()
        if used and not (resume or overwrite):
            raise InputError(f"{out} already holds a run. Continue it with --resume, or replace it with --overwrite.")
        paths = [data] if isinstance(data, str | os.PathLike) else data
        training, validation = _read(paths, reporter, format=format, voc_origin=voc_origin)
        digest = _digest(training) + _digest(validation)
        validation = _checked_on(validation, reporter)
        if resume and not used:
            reporter.note(f"{out} holds no run to resume, so one starts.")
        if used and resume:
            network, record, state = folder.read()
            _check_resumable(record, options, digest, processes.total)
            settings, note = Settings(**record.settings), f"Resuming after step {record.step}."
        else:
            network, note = new_network(settings, training)
            record, state = Record(asdict(settings), digest, processes.total), {}
        reporter.note(note)
        optimizer = equip_for_training(network.to(processes.device), settings)
        restore_optimizer(optimizer, state)
        batches = Batches(training, settings, processes.rank, processes.total)
        copies = describe_duplicates(find_duplicates(training, validation), len(validation)) if leader else []
        if leader:
            folder.tidy()
            if used and resume:
                folder.save_log(record)  # a kill may have come between the checkpoint and the log
            else:
                folder.start(network, record)
        if workers is None:  # on a CPU the network needs every core
            workers = 0 if processes.device.type == "cpu" else min(8, (os.cpu_count() or 1) // processes.total)
        Loop(network, optimizer, settings, record, folder, processes, reporter).run(batches, validation, workers)
        for note in copies:
            reporter.note(note)
    return record
