"""Images that a table names, and images whose files do not say how to show them."""

import struct
import zlib
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import perdure
from perdure import InputError
from perdure.benchmarks.files import TaskFiles
from perdure.system.warning_log import collected

SPLITS = {"train": range(20), "test": range(20, 26)}


def save(pixels, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(pixels).save(path)


def read(path="data", **settings):
    with collected() as said:
        (task,) = TaskFiles(path=path, **settings).tasks(None)
    return task, said


def first_pixels(rows):
    return [int(rows.pictures.pixels(row).flat[0]) for row in rows.indices]


@pytest.mark.parametrize(
    ("suffix", "header", "line", "settings"),
    [
        ("csv", "image,label\n", "images/{}.png,{}\n", {}),
        ("csv", "filename;label\n", "{}.png;{}\n", {}),
        ("csv", "photo,label\n", "images\\{}.png,{}\n", {"image_column": "photo"}),
        ("csv", "text,label\n", "data/images/{}.png,{}\n", {}),
        ("tsv", "", "images/{}.png\t{}\n", {"columns": ["image", "label"]}),
        ("jsonl", "", '{{"file_name": "images/{}.png", "label": {}}}\n', {}),
        ("txt", "", "images/{}.png {}\n", {}),
        ("parquet", "image,label\n", "images/{}.png,{}\n", {}),
    ],
)
def test_a_table_gives_the_images_that_it_names(suffix, header, line, settings):
    for split, numbers in SPLITS.items():
        for number in numbers:
            save(np.full((2, 2), number, np.uint8), f"data/images/{number}.png")
        table = Path(f"data/{split}.{suffix}")
        table.write_text(header + "".join(line.format(number, number % 2) for number in numbers))
        if suffix == "parquet":
            pd.read_csv(table).to_parquet(table)
    task, said = read(**settings)
    assert first_pixels(task.test) == [*SPLITS["test"]] and task.test.targets.tolist() == [0, 1] * 3 and not said
    Path("data/images/21.png").unlink()
    with pytest.raises(InputError, match=rf"test.{suffix}, (line|row) \d names the image '.*21.png', which is not in"):
        read(**settings)


def test_one_table_of_images_with_a_column_of_splits():
    rows = [(f"{number}.png", number % 2, split) for split, numbers in SPLITS.items() for number in numbers]
    for number in range(26):
        save(np.full((2, 2), number, np.uint8), f"data/images/{number}.png")
    pd.DataFrame(rows, columns=["path", "label", "split"]).to_csv("data/labels.csv")
    assert first_pixels(read()[0].test) == [*SPLITS["test"]]


def halves(number, value):
    """Bright on the left or on the right, by its class. No two are equal."""
    return np.array([[0, value, number] if number % 2 else [value, 0, number]], np.uint16)


@pytest.mark.parametrize("suffix", ["png", "tif"])
@pytest.mark.parametrize("white", [255, 1023, 4095, 65535])
def test_16_bit_images_are_scaled_alike_in_all_splits(white, suffix):
    for split, numbers in SPLITS.items():
        for number in numbers:
            save(
                halves(number, white if split == "train" else white // 5),
                f"data/{split}/{number % 2}/{number}.{suffix}",
            )
    task, _ = read()
    assert max(first_pixels(task.train)) == 255 and max(first_pixels(task.test)) in (50, 51)
    assert max(first_pixels(read(rules_version=2)[0].train)) == white >> 8


def test_a_new_image_is_shown_as_in_training_whatever_it_comes_with():
    for split, numbers in SPLITS.items():
        for number in numbers:
            save(halves(number, 4095), f"data/{split}/{number % 2}/{number}.png")
    perdure.run(["benchmark=files", "benchmark.path=data", "model=mlp", "adapter=none", "train.epochs=1", "out=run"])
    model = perdure.load("run")
    white_drawing = Image.fromarray(np.array([[[255, 12], [255, 0], [255, 0]]], np.uint8))
    images = [Image.fromarray(halves(0, 200)), Image.fromarray(halves(0, 12).astype(np.uint8)), white_drawing]
    dim, same_in_bytes, drawn = (next(model.predictions([image])) for image in images)
    assert dim == same_in_bytes == drawn


def test_16_bit_colour_that_would_be_black_is_refused():
    def chunk(kind, content):
        return struct.pack(">I", len(content)) + kind + content + struct.pack(">I", zlib.crc32(kind + content))

    header, pixel = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), struct.pack(">BHHH", 0, 1000, 200, 0)
    Path("data/a").mkdir(parents=True)
    parts = chunk(b"IHDR", header) + chunk(b"IDAT", zlib.compress(pixel)) + chunk(b"IEND", b"")
    Path("data/a/1.png").write_bytes(b"\x89PNG\r\n\x1a\n" + parts)
    with pytest.raises(InputError, match="small values in 16-bit colour"):
        read()


def test_no_image_is_left_out_for_its_format():
    for split, numbers in SPLITS.items():
        for number in numbers:
            save(
                np.full((2, 2), number, np.uint8),
                f"data/{split}/{number % 2}/{number}.{'png' if number % 3 else 'tga'}",
            )
    Path("data/test/0/20.heic").touch()  # the original of a converted one
    assert sorted(first_pixels(read()[0].test)) == [*SPLITS["test"]]
    Path("data/test/0/99.heic").touch()
    with pytest.raises(InputError, match=r"99.heic, are in a format that is not read"):
        read()
