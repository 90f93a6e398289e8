from pathlib import Path

import pytest

from fastrpn.data import Dataset, Sample, scoring_split, training_split
from fastrpn.errors import InputError


def made(boxes=((0, 0, 5, 5),), **splits):
    dataset = Dataset("yolo", Path("set"))
    dataset.update({split: [Sample(f"{i}.jpg", (9, 9), boxes) for i in numbers] for split, numbers in splits.items()})
    return dataset


def numbers(samples):
    return sorted(int(sample.image_id) for sample in samples)


def test_a_sets_own_splits_are_used():
    dataset = made(train=[1, 2], val=[3], test=[4])
    assert training_split(dataset) == (dataset["train"], dataset["val"], [])
    assert scoring_split(dataset) == scoring_split(dataset, "valid") == ("val", dataset["val"], [])
    assert numbers(scoring_split(dataset, "test")[1]) == [4]
    assert numbers(scoring_split(dataset, "all")[1]) == [1, 2, 3, 4]


@pytest.mark.parametrize("splits", [{"all": range(100)}, {"train": range(99, -1, -1), "test": [100]}])
def test_training_and_scoring_hold_out_the_same_images(splits):
    train, val, notes = training_split(made(**splits))
    assert numbers(train + val) == list(range(100)) and "15 of the 100" in notes[0]
    assert numbers(val) == numbers(training_split(made(all=range(100)))[1])
    name, scored, scoring_notes = scoring_split(made(**splits))
    assert (name, numbers(scored), scoring_notes) == ("val", numbers(val), notes)
    assert numbers(scoring_split(made(**splits), "train")[1]) == numbers(train)


def test_tiny_sets():
    assert [len(part) for part in training_split(made(all=[1, 2]))] == [1, 1, 1]
    assert [len(part) for part in training_split(made(all=[1]))] == [1, 0, 1]
    assert "train images are scored" in scoring_split(made(all=[1]))[2][0]


def test_images_listed_twice_are_not_trained_on():
    train, val, notes = training_split(made(train=[1, 2, 3], val=[2], test=[3]))
    assert (numbers(train), numbers(val), len(notes)) == ([1], [2], 2)
    train, val, notes = training_split(made(train=range(20), val=range(20)))
    assert (len(train), len(val)) == (17, 3) and "every training image" in notes[0]


def test_refusals():
    with pytest.raises(InputError, match="no train split"):
        training_split(made(test=[1, 2]))
    assert scoring_split(made(test=[1, 2]))[0] == "test"
    with pytest.raises(InputError, match="has a box"):
        training_split(made(boxes=(), train=[1, 2]))
    with pytest.raises(InputError, match="no test split; choose from val, train, all"):
        scoring_split(made(train=[1], val=[2]), "test")
