"""Data as users have it gives the same images and labels as clean data."""

import json
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from btdsec.attacks.data.classes import Classes
from btdsec.attacks.data.dataset import Dataset, list_data
from btdsec.attacks.data.preprocessing import arrangement, normalisation
from btdsec.attacks.data.settings import DataSettings
from btdsec.attacks.data.spreadsheet import labels_by_file
from btdsec.attacks.data.table import read_table
from btdsec.attacks.notes import Notes
from btdsec.tracer.errors import InputError

PIXELS = np.random.default_rng(0).integers(256, size=(3, 6, 8, 3), dtype=np.uint8)
NCHW = PIXELS.transpose(0, 3, 1, 2)
NAMES = ["ant", "bee", "cat"]


def read(path, shape=(3, 6, 8), notes=None, **keys):
    keys = DataSettings(str(path), **keys)
    notes = notes or Notes()
    return list_data(keys, Classes(3, keys.class_names), notes).read(shape, 0, notes)


def save(folder, names):
    for name, pixels in zip(names, PIXELS, strict=False):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / name, "PNG")


def test_every_kind_of_picture_among_stray_files(tmp_path):
    picture, grey = Image.fromarray(PIXELS[0]), PIXELS[0, ..., 0]
    turned = Image.Exif()
    turned[0x0112] = 6
    picture.convert("RGBA").save(tmp_path / "a.png")
    picture.rotate(90, expand=True).save(tmp_path / "b.PNG", exif=turned)
    Image.fromarray(grey).save(tmp_path / "c.bmp")
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "d.png")
    Image.new("RGB", (90, 31), (200, 100, 0)).save(tmp_path / "e.JPG", quality=100)
    Image.new("RGBA", (3, 3), (9, 9, 9, 0)).save(tmp_path / "f.png")
    for stray in ("notes.txt", "._a.png", ".DS_Store", "broken.jpg"):
        (tmp_path / stray).write_text("not an image")
    data = read(tmp_path, notes=(notes := Notes()))
    assert data.labels is None and len(data.images) == 6
    assert (data.images[:2] == NCHW[0]).all() and (data.images[2:4] == grey).all() and (data.images[5] == 255).all()
    assert data.images[4].mean((1, 2)) == pytest.approx([200, 100, 0], abs=2)
    assert "notes.txt" in notes.warnings[0] and "broken.jpg" in notes.warnings[1]


def test_cropping_and_stretching(tmp_path):
    Image.fromarray(np.pad(np.full((20, 20), 255, np.uint8), ((10, 10), (30, 30)))).save(tmp_path / "a.png")
    shares = [
        read(tmp_path, (1, 20, 20), **keys).images.mean() / 255 for keys in ({"fit": "stretch"}, {}, {"resize": 40})
    ]
    assert shares == pytest.approx([1 / 8, 1 / 4, 1], abs=0.01)


@pytest.mark.parametrize(
    ("folders", "keys", "labels"),
    [(NAMES, {}, [0, 1, 2]), (["2", "00"], {}, [0, 2]), (["Ant", "cat"], {"class_names": NAMES[::-1]}, [2, 0])],
)
def test_a_folder_for_each_class(folders, keys, labels, tmp_path):
    save(tmp_path, [f"{folder}/x.png" for folder in folders])
    assert read(tmp_path, **keys).labels.tolist() == labels


def test_folders_that_match_no_classes_are_not_guessed(tmp_path):
    save(tmp_path, ["ant/x.png", "cat/x.png"])
    with pytest.raises(InputError, match="class_names"):
        read(tmp_path)
    assert read(tmp_path, ignore_labels=True).labels is None


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("a.png,2\nb é.png,0\nc.png,1\n", "utf-8"),
        ('File,Label,\r\n"a.png",2.0,\r\n b é.png , 0,\r\nc.png,1,\r\n,,\r\n', "utf-8-sig"),
        ("sep=;\r\nKlasse;Datei\r\n2,0;A.PNG\r\n0,0;b é.png\r\n1,0;c.png\r\n", "cp1252"),
        ("id\tnote\tclass\nC:\\photos\\a.png\tx, y\tcat\nb e\u0301\t\tAnt\n./c.png\t\tbee\n", "utf-16"),
    ],
)
def test_labels_as_a_spreadsheet_saves_them(text, encoding, tmp_path):
    save(tmp_path, ["a.png", "b é.png", "c.png"])
    (tmp_path / "sheet.csv").write_bytes(text.encode(encoding))
    assert read(tmp_path, labels=str(tmp_path / "sheet.csv"), class_names=NAMES).labels.tolist() == [2, 0, 1]
    assert read(tmp_path, class_names=NAMES).labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a.png,1\na.png,2", "two different"),
        ("a.png,1,2", "which column"),
        ("z.png,1", "none of"),
        ("a.png,3", "0 to 2"),
    ],
)
def test_unclear_labels_get_a_message(text, message, tmp_path):
    save(tmp_path, ["a.png"])
    (tmp_path / "sheet.txt").write_text(text)
    with pytest.raises(InputError, match=message):
        read(tmp_path, labels=str(tmp_path / "sheet.txt"))


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.binary(max_size=40) | st.lists(st.sampled_from([*',;\t\r\n"\0./\\1', "a.png", "label", "sep="])).map("".join))
def test_any_sheet_gives_labels_or_a_message(tmp_path_factory, content):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    try:
        assert set(labels_by_file(path, ["a.png"])) <= {"a.png"}
    except InputError as error:
        assert "any.csv" in str(error)


@pytest.mark.parametrize("array", [PIXELS, NCHW, NCHW / 255, PIXELS.astype("f4"), PIXELS.astype(np.uint16) * 257])
def test_arrays_in_any_layout_and_range(array, tmp_path):
    np.save(tmp_path / "x.npy", array)
    np.savez(tmp_path / "x.npz", array, np.eye(3)[[2, 0, 1]])
    (tmp_path / "y.csv").write_text("label\n2\n0\n1\n")
    for data in (read(tmp_path / "x.npy", labels=str(tmp_path / "y.csv")), read(tmp_path / "x.npz")):
        assert np.array_equal(data.images, NCHW) and data.labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": NCHW / 128 - 1}, "before normalisation"),
        ({"x": np.array([{}], object)}, "never unpickled"),
        ({"x_train": NCHW, "x_test": NCHW}, "several arrays"),
        ({"x": NCHW, "y": np.arange(2)}, "one for each"),
    ],
)
def test_unclear_arrays_get_a_message(arrays, message, tmp_path):
    np.savez(tmp_path / "x.npz", **arrays)
    with pytest.raises(InputError, match=message):
        read(tmp_path / "x.npz")


@pytest.mark.parametrize(
    ("input_shape", "image_shape", "layout"),
    [
        ((1, 3, 20, 30), (3, 20, 30), "nchw"),
        ((1, 32, 32, 3), (3, 32, 32), "nhwc"),
        ((1, 28, 28, 1), (1, 28, 28), "nhwc"),
        ((1, 784), (1, 28, 28), "nchw"),
    ],
)
def test_the_layout_is_inferred_and_flagged(input_shape, image_shape, layout):
    encoding = arrangement(input_shape, DataSettings(), notes := Notes())
    assert (encoding.image_shape, encoding.layout) == (image_shape, layout)
    assert notes.assumed[-1]["key"] == "data.layout"


def test_labels_reveal_a_binary_that_takes_bgr_bytes():
    def answers(encoding, images):
        blue = encoding.tensors(images)[:, 0, 0, 0]
        return np.abs(blue[:, None] - [10, 100, 200]).argmin(1)

    labels = np.arange(30) % 3
    images = np.zeros((30, 3, 1, 1), np.uint8)
    images[:, 2, 0, 0] = np.array([10, 100, 200])[labels]
    base, notes = arrangement((1, 3, 1, 1), DataSettings(layout="nchw"), Notes()), Notes()
    found = normalisation(base, DataSettings(), 3, Dataset(images, labels, labels), answers, notes)
    assert (found.bgr, found.scale, found.mean) == (True, 255, (0,))
    assert [each["key"] for each in notes.assumed] == ["data.scale", "data.mean", "data.std", "data.bgr"]


@pytest.mark.parametrize(
    "text",
    [
        "Labels of the trial\n\nfile,label\na.png,2\nb.png,0\nc.png,1\n",
        "Labels; checked twice,,\nnote,file,label\nx,a.png,2\n,b.png,0\n,c.png,1\nTotal,3\n",
        "# exported on Monday, by hand, twice\na.png;2\n# b.png was 1\nb.png;0\nc.png;1\n",
    ],
)
def test_titles_and_comments_in_a_sheet(text, tmp_path):
    save(tmp_path, ["a.png", "b.png", "c.png"])
    (tmp_path / "sheet.csv").write_text(text)
    assert read(tmp_path).labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize(
    "text", ["My labels\nid,label\n7,2\n8,0\n9,1", "# note, with a comma\n2\n0\n1", "Title\n2\n0\n1"]
)
def test_titles_and_comments_above_an_arrays_labels(text, tmp_path):
    np.save(tmp_path / "x.npy", PIXELS)
    (tmp_path / "y.csv").write_text(text)
    assert read(tmp_path / "x.npy", labels=str(tmp_path / "y.csv")).labels.tolist() == [2, 0, 1]


@pytest.mark.parametrize("zipped", [False, True])
@pytest.mark.parametrize("top", ["", "set/"])
def test_splits_are_no_classes(top, zipped, tmp_path):
    for split in ("train", "val"):
        save(tmp_path / "data", [f"{top}{split}/{name}/x.png" for name in NAMES])
    save(tmp_path / "data", [f"{top}test/x.png"])
    data = read(shutil.make_archive(tmp_path / "data", "zip", tmp_path / "data") if zipped else tmp_path / "data")
    assert data.labels.tolist() == [0, 1, 2] and data.sources[0] == f"{top}val/ant/x.png"
    assert np.array_equal(data.images, NCHW)


def test_a_zip_of_a_flat_folder_with_its_sheet(tmp_path):
    save(tmp_path / "data", ["photos/a.png", "photos/b.png", "__MACOSX/photos/._a.png"])
    assert read(shutil.make_archive(tmp_path / "bare", "zip", tmp_path / "data")).labels is None
    (tmp_path / "data/photos/labels.csv").write_text("a.png,2\nb.png,1")
    assert read(shutil.make_archive(tmp_path / "both", "zip", tmp_path / "data")).labels.tolist() == [2, 1]


@pytest.mark.parametrize(
    "names",
    [
        {"1": "bee", "0": "ant", "2": "cat"},
        {"cat": 2, "ant": 0, "bee": 1},
        {str(index): [f"n{index}", name] for index, name in enumerate(NAMES)},
        {"id2label": dict(enumerate(NAMES)), "hidden_size": 8},
        {"classes": NAMES},
    ],
)
def test_class_names_as_a_json_object(names, tmp_path):
    (tmp_path / "names.json").write_text(json.dumps(names, indent=1))
    assert Classes(3, str(tmp_path / "names.json")).names == NAMES


@pytest.mark.parametrize(
    "text",
    [
        "a,b,c,label\n1.5,-2,3,x\n4,5e-1,6,y\n",
        "Sensor export\n\nid;Label;a;b;c\r\n1;x;1,5;-2;3\r\n2;y;4;0,5;6\r\n;;;;\r\n",
        "# by hand\n,a,b,c,note,class\n0,1.5,-2,3,fine,x\n# a gap\n1,4,.5,6,,y\n",
        "a\tb\tc\ttarget\n1.5\t-2\t3\tx\n4\t0.5\t6\ty\n",
    ],
)
def test_a_table_as_people_save_it(text, tmp_path):
    (tmp_path / "rows.csv").write_text(text)
    table = read_table(tmp_path / "rows.csv", 3, Notes())
    assert (table.values.tolist(), table.names) == ([[1.5, -2, 3], [4, 0.5, 6]], ["a", "b", "c"])
    assert table.labels == ["x", "y"]


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("1,2,3\n4,,6\n7,8,9", {}, "column 2, row 2"),
        ("1,2\n3,4", {}, "2 columns of features, and the binary takes 3"),
        ("1,2,3,0\n3,4,5,1", {}, "Head the labels"),
        ("1,234;2;3\n2,500;4;5", {}, "thousands or decimals"),
        ("just words", {}, "no rows of numbers"),
        ("age,b,c\n1,2,3\n4,5,6", {"frozen": ["aeg"]}, "Did you mean 'age'"),
        ("1,2,3\n4,5,6", {"range": [0, 5]}, "outside its data.range"),
        ("1,2,3\n4,5,6", {"budget": [1, 2]}, "2 entries for 3"),
        ("1,2,3", {}, "No feature may change"),
    ],
)
def test_an_unclear_table_gets_a_message(text, keys, message, tmp_path):
    (tmp_path / "rows.csv").write_text(text)
    with pytest.raises(InputError, match=message):
        list_data(DataSettings(str(tmp_path / "rows.csv"), **keys), None, Notes(), (1, 3))


@pytest.mark.parametrize(
    ("shape", "low", "high", "features"),
    [((20,), 0, 1, True), ((784,), 0, 1, False), ((784,), -1, 1, True), ((49, 40), 0, 12, True), ((90, 3), 0, 1, True)],
)
def test_features_are_told_from_pictures(shape, low, high, features, tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).uniform(low, high, (5, *shape)))
    listing = list_data(DataSettings(str(tmp_path / "x.npy")), None, Notes(), (1, *shape))
    assert (listing.features is not None) == features
