from labelled import picture, put
from PIL import Image

from fastrpn.data import Sample, describe_duplicates, duplicates, find_duplicates


def test_copies_are_found_by_content(tmp_path, monkeypatch):
    train = [picture(tmp_path / f"train/{seed}.png", 240, 320, seed=seed) for seed in range(3)]
    train.append(put(tmp_path / "train/broken.png", "?"))
    val = [picture(tmp_path / "0.png", 240, 320, seed=9), put(tmp_path / "renamed.png", train[1].read_bytes())]
    with Image.open(train[2]) as image:
        image.resize((200, 150)).save(tmp_path / "smaller.jpg", quality=80)
        image.paste("white", (100, 100, 130, 130))
        image.save(tmp_path / "new object.png")
    val += [tmp_path / "smaller.jpg", tmp_path / "new object.png", tmp_path / "absent.png"]
    train, val = ([Sample(path, (240, 320)) for path in paths] for paths in (train, val))

    pairs = find_duplicates(train, val)
    assert pairs == [(val[1], train[1]), (val[2], train[2])]
    assert describe_duplicates(pairs, 5)[0].startswith("2 of the 5 scored images are also among the training images")
    assert describe_duplicates([], 5) == find_duplicates([], val) == []
    monkeypatch.setattr(duplicates, "MOST_DECODED", 0)
    assert find_duplicates(train, val) == pairs[:1]
