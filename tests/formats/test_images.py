"""Image files, and the formats that point to them."""

import json

import numpy as np
import pytest
from PIL import Image

from slp_lightning.data.formats import ReadOptions, read_rows, stream_inputs
from slp_lightning.data.formats.image_files import read_voc
from slp_lightning.errors import InputError
from slp_lightning.preprocessing.images import check_images, load_image
from tests.formats.files import labels_of, write


def palette_image():
    image = Image.new("P", (4, 4), 1)
    image.putpalette([0, 0, 0, 10, 200, 30])
    return image


@pytest.mark.parametrize(
    ("image", "name", "settings", "colour"),
    [
        (Image.new("L", (4, 4), 90), "grey.png", {}, (90, 90, 90)),
        (Image.new("1", (4, 4), 1), "bits.png", {}, (255, 255, 255)),
        (Image.new("I;16", (4, 4), 90 * 257), "deep.png", {}, (90, 90, 90)),
        (Image.new("F", (4, 4), 0.2), "float.tif", {}, (51, 51, 51)),
        (Image.new("CMYK", (4, 4), (0, 255, 255, 0)), "print.jpg", {}, (255, 0, 0)),
        (palette_image(), "palette.png", {}, (10, 200, 30)),
        (palette_image(), "clear.png", {"transparency": 1}, (255, 255, 255)),
        (Image.new("RGBA", (4, 4), (255, 0, 0, 128)), "half.png", {}, (255, 127, 127)),
        (Image.new("LA", (4, 4), (0, 0)), "grey-clear.png", {}, (255, 255, 255)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_images_load_as_they_look(tmp_path, image, name, settings, colour):
    image.save(tmp_path / name, **settings)
    loaded = load_image(tmp_path / name)
    assert loaded.mode == "RGB"
    np.testing.assert_allclose(loaded.getpixel((1, 1)), colour, atol=2)


def test_exif_rotation_and_reduced_decoding(tmp_path):
    pixels = np.zeros((160, 320, 3), dtype=np.uint8)
    pixels[:, :160] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(pixels).save(tmp_path / "turned.jpg", exif=exif)
    np.testing.assert_allclose(load_image(tmp_path / "turned.jpg"), np.rot90(pixels, -1), atol=4)
    assert load_image(tmp_path / "turned.jpg", min_side=70).size == (80, 160)


@pytest.mark.parametrize(
    ("dtype", "white"), [("u2", 1023), ("u2", 4095), ("u2", 65535), ("f4", 1.01), ("f4", 9)]
)
def test_a_deep_picture_keeps_its_grey_levels(tmp_path, dtype, white):
    levels = np.arange(256).reshape(16, 16)
    Image.fromarray((levels / 255 * white).astype(dtype)).save(tmp_path / "ramp.tif")
    assert np.array_equal(np.asarray(load_image(tmp_path / "ramp.tif"))[:, :, 0], levels)


def test_arrays():
    assert load_image(np.full((2, 3, 1), 0.2)).getpixel((0, 0)) == (51, 51, 51)
    with pytest.raises(InputError, match="height x width"):
        load_image(np.zeros((3, 8, 8), dtype=np.uint8))
    with pytest.raises(InputError, match="from 0 to 1"):
        load_image(np.full((2, 2), 200.0))


def test_all_unusable_files_are_named_together(tmp_path):
    noise = np.random.default_rng(0).integers(0, 255, (64, 64, 3), dtype=np.uint8)
    Image.fromarray(noise).save(tmp_path / "good.jpg")
    write(tmp_path / "cut.jpg", (tmp_path / "good.jpg").read_bytes()[:1500])
    write(tmp_path / "page.jpg", "<html>")
    with pytest.raises(InputError, match=r"(?s)3 of 4 images.*cut.jpg.*page.jpg.*gone.jpg does not exist"):
        check_images([tmp_path / f"{name}.jpg" for name in ("good", "cut", "page", "gone")])


def test_the_limit_on_pixels(tmp_path, monkeypatch):
    Image.new("L", (20, 20)).save(tmp_path / "big.png")
    monkeypatch.setenv("SLP_MAX_IMAGE_PIXELS", "399")
    with pytest.raises(InputError, match="SLP_MAX_IMAGE_PIXELS"):
        load_image(tmp_path / "big.png")


@pytest.mark.filterwarnings("error::RuntimeWarning", "error::UserWarning")
@pytest.mark.parametrize("suffix", [".png", ".jpg", ".tif", ".gif", ".bmp"])
def test_pillows_own_limit_is_left_to_the_host_program(tmp_path, monkeypatch, suffix):
    assert Image.MAX_IMAGE_PIXELS is not None
    Image.new("L", (20, 20)).save(tmp_path / f"big{suffix}", compression="tiff_lzw")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 10)
    assert load_image(tmp_path / f"big{suffix}").size == (20, 20)
    with pytest.raises(Image.DecompressionBombError):
        Image.open(tmp_path / f"big{suffix}")


def test_a_table_of_paths(read, tmp_path):
    files = [write(tmp_path / "photos" / name, b"") for name in ("a.jpg", "b.PNG")]
    rows = read("file,tags\nphotos/a.jpg,cat\nphotos\\b.PNG,dog\n")
    assert (rows.kind, rows.inputs) == ("image", files)
    assert (
        read("image_id,tags\na,cat\nb,dog\n", kind="image", image_root=str(files[0].parent)).inputs == files
    )
    with pytest.raises(InputError, match="row 3, column 'file': the image path is empty"):
        read("file,tags\na.jpg,cat\n,dog\n")


def test_new_images_that_are_named_like_the_training_images_are_a_question(read, tmp_path):
    old, new = (write(tmp_path / folder / "0001.jpg", b"") for folder in ("old", "new"))
    like = read("file,tags\n0001.jpg,cat\n", image_root=str(old.parent)).layout

    def images(folder, cell="0001.jpg", **options):
        table = write(tmp_path / folder / "list.csv", f"file\n{cell}\n")
        return next(stream_inputs(table, ReadOptions(**options), kind="image", like=like)).inputs

    with pytest.raises(InputError, match=r"old.*new.*--data.image_root"):
        images("new")
    assert images("elsewhere") == images("new", image_root=str(old.parent)) == [old]
    assert images("new", new) == images("new", image_root=str(new.parent)) == [new]


def annotation(*names):
    objects = (
        f"<object><part><name>hand</name></part><name>{name}</name><difficult>1</difficult></object>"
        for name in names
    )
    return f"<annotation><filename>stale.jpg</filename>{''.join(objects)}</annotation>"


def test_voc_folder_and_list(tmp_path):
    for image_id, names in {"a": ["person", "dog", "dog"], "b": [], "c": ["cat"]}.items():
        write(tmp_path / "Annotations" / f"{image_id}.xml", annotation(*names))
        write(tmp_path / "JPEGImages" / f"{image_id}.png", b"")
    rows = read_rows(tmp_path)
    assert labels_of(rows) == [["dog", "person"], [], ["cat"]]
    assert rows.inputs[0] == tmp_path / "JPEGImages" / "a.png"
    listed = write(tmp_path / "ImageSets" / "Main" / "cat_val.txt", "c  1\r\na -1\r\n")
    assert read_rows(listed).ids == next(stream_inputs(listed, kind="image")).ids == ["c", "a"]
    with pytest.raises(InputError, match="no XML file for 'z'"):
        read_voc(tmp_path, ids=["z"])


def test_xml_entities_are_not_expanded(tmp_path):
    write(tmp_path / "Annotations" / "a.xml", f'<!DOCTYPE a [<!ENTITY x "cat">]>{annotation("&x;")}')
    with pytest.raises(InputError, match="entities"):
        read_rows(tmp_path)


@pytest.mark.parametrize("header", ["image_name", "Id"])
def test_names_without_a_suffix_are_found_in_a_folder_nearby(read, tmp_path, header):
    content = f"{header},tags\ntrain_0,haze primary\ntrain_1,primary\n"
    files = [write(tmp_path / "train-jpg" / f"train_{number}.jpg", b"") for number in range(2)]
    write(tmp_path / "test-jpg" / "test_0.jpg", b"")
    assert read(content).inputs == read(content, kind="image").inputs == files
    write(tmp_path / "train-tif" / "train_0.tif", b"")
    with pytest.raises(InputError, match=r"train-jpg.*train-tif.*--data.image_root"):
        read(content)


def test_image_names_are_not_text_when_the_files_are_elsewhere(read):
    assert read("image_name,tags\ntrain_0,a\ntrain_1,b\n").kind == "image"


def test_coco(tmp_path):
    document = {
        "images": [{"id": 9, "file_name": "nine.jpg"}, {"id": 4, "file_name": "four.jpg"}],
        "categories": [{"id": 10, "name": "ant"}, {"id": 2, "name": "zebra"}, {"id": 30, "name": "cow"}],
        "annotations": [
            {"image_id": 4, "category_id": 10, "area": 6.0, "bbox": [0, 0, 2, 3]},
            {"image_id": 4, "category_id": 2, "area": 1.5, "bbox": [0, 0, 0.5, 3]},
        ],
    }
    path = write(tmp_path / "annotations" / "instances_val.json", json.dumps(document))
    image = write(tmp_path / "val" / "nine.jpg", b"")
    rows = read_rows(path)
    assert (rows.ids, rows.label_names, rows.inputs[0]) == (["9", "4"], ["zebra", "ant", "cow"], image)
    assert labels_of(rows) == [[], ["ant", "zebra"]]

    document["annotations"][1]["category_id"] = 3
    with pytest.raises(InputError, match="annotation 2 has category 3"):
        read_rows(write(path, json.dumps(document)))
    del document["annotations"]
    assert next(stream_inputs(write(path, json.dumps(document)), kind="image")).ids == ["9", "4"]


def test_a_bare_folder_can_only_be_predicted(tmp_path):
    for name in ("b.jpg", "a/c.PNG", "._b.jpg", "notes.txt"):
        write(tmp_path / name, b"")
    with pytest.raises(InputError, match=r"(?s)2 of 2 images.*c\.PNG.*b\.jpg.*out of the folder"):
        next(stream_inputs(tmp_path, kind="image"))
    for name in ("b.jpg", "a/c.PNG"):
        Image.new("RGB", (2, 2)).save(tmp_path / name)
    assert next(stream_inputs(tmp_path, kind="image")).ids == ["a/c.PNG", "b.jpg"]
    assert next(stream_inputs(tmp_path / "b.jpg", kind="image")).inputs == [tmp_path / "b.jpg"]
    with pytest.raises(InputError, match="can only be predicted"):
        read_rows(tmp_path)
