"""The image readers, and what the DataModule makes of a path."""

import hashlib
import io
import os
import pickle
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import torch
from PIL import Image

from tests.helpers import threads
from tests.images import COLOURS, write_classes, write_idx
from torchnerv.data import Cifar10Reader, IdxReader, ImageDataModule, ImageFolderReader
from torchnerv.data.images.splits import FASHION_MNIST
from torchnerv.data.readers import cifar, image_folder, images
from torchnerv.errors import UserError

PIXELS = np.random.default_rng(0).integers(256, size=(12, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(12) % 10

pytestmark = pytest.mark.filterwarnings("ignore:.*only 2 of the 5 training batches")


def everything(reader):
    order = np.argsort(reader.chosen)
    assert [len(block["inputs"]) for block in reader] == reader.block_sizes.tolist()
    return [np.concatenate([b[key] for b in reader])[order] for key in ("inputs", "targets")]


def write_cifar(file, version, pickled=None):
    with tarfile.open(file, "w:gz") as archive:
        for name, rows in (
            ("data_batch_2", slice(5, 10)),
            ("test_batch", slice(10, 12)),
            ("data_batch_1", slice(5)),
        ):
            flat = PIXELS[rows].reshape(-1, 3072)
            if version == "bin":
                name, contents = f"{name}.bin", np.c_[LABELS[rows], flat].astype("B").tobytes()
            else:
                contents = pickle.dumps(
                    pickled or {b"data": flat, b"labels": LABELS[rows].tolist()}, 2
                )
            member = tarfile.TarInfo(f"cifar-10-batches-{version}/{name}")
            member.size = len(contents)
            archive.addfile(member, io.BytesIO(contents))
    return file


@pytest.mark.parametrize("version", ["bin", "py"])
def test_cifar_packed_and_unpacked(tmp_path, version):
    with tarfile.open(file := write_cifar(tmp_path / "cifar.tar.gz", version)) as archive:
        archive.extractall(tmp_path, filter="data")
    for path in (file, tmp_path, tmp_path / f"cifar-10-batches-{version}"):
        data = ImageDataModule(path)
        np.testing.assert_equal(everything(data.train), [PIXELS[:10], LABELS[:10]])
        np.testing.assert_equal(everything(data.val), [PIXELS[10:], LABELS[10:]])
    assert data.facts.classes[3] == "cat"
    file.write_bytes(file.read_bytes()[:-5000])
    with pytest.raises(UserError, match=r"cifar\.tar\.gz is cut off"):
        Cifar10Reader(file)


def test_a_pickle_runs_nothing(tmp_path):
    class Makes:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    with pytest.raises(UserError, match=r"data_batch_2 .* names \w+\.mkdir"):
        Cifar10Reader(write_cifar(tmp_path / "cifar.tgz", "py", Makes()))
    assert not (tmp_path / "made").exists()


def test_cifar_is_fetched_once_and_checked(tmp_path, monkeypatch):
    archive, asked = write_cifar(tmp_path / "cifar.tar.gz", "bin"), []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), partial(Handler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setenv("TORCHNERV_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr(cifar, "URL", f"http://127.0.0.1:{server.server_port}/cifar.tar.gz")
        with pytest.raises(UserError, match=r"cannot fetch .*invalid hash"):
            ImageDataModule(dataset="cifar10")
        assert not any(path.is_dir() for path in (tmp_path / "cache").iterdir())
        monkeypatch.setattr(cifar, "SHA256", hashlib.sha256(archive.read_bytes()).hexdigest())
        assert len(ImageDataModule(dataset="cifar10").train.chosen) == 10
        assert len(Cifar10Reader(split="test").chosen) == 2
        server.shutdown()
    assert asked == ["/cifar.tar.gz"] * 2


@pytest.mark.parametrize(
    "name", ["{}-{}-idx{}-ubyte.gz", "{}-{}.idx{}-ubyte", "K-{}-{}-IDX{}-UBYTE.GZ"]
)
def test_idx(tmp_path, name):
    for split, rows in (("train", slice(10)), ("t10k", slice(10, 12))):
        write_idx(file := tmp_path / name.format(split, "images", 3), PIXELS[rows, 0, :5])
        write_idx(labels := tmp_path / name.format(split, "labels", 1), LABELS[rows])
    data = ImageDataModule(tmp_path)
    np.testing.assert_equal(everything(data.val), [PIXELS[10:, :1, :5], LABELS[10:]])
    np.testing.assert_allclose(data.facts.std, [PIXELS[:10, 0, :5].std()])
    assert ImageDataModule(tmp_path, normalize="mean").facts.std == [1]
    assert IdxReader(file, size=8, channels=3)[0]["inputs"].shape == (2, 3, 8, 8)
    assert IdxReader(file, classes=["1", "0"]).labels.tolist() == [1, 0]
    with pytest.raises(UserError, match="class 0, which training did not have"):
        IdxReader(file, classes=["1", "2"])
    write_idx(labels, LABELS)
    with pytest.raises(UserError, match="2 images and 12 labels"):
        IdxReader(file)
    file.write_bytes(file.read_bytes()[:-9])
    with pytest.raises(UserError, match=f"{file.name} (is cut off|holds 327 bytes)"):
        IdxReader(file)


@pytest.mark.skipif(not FASHION_MNIST.exists(), reason="needs Debian's dataset-fashion-mnist")
def test_fashion_mnist():
    data = ImageDataModule(dataset="fashion_mnist")
    assert np.bincount(data.train.labels).tolist() == [6000] * 10
    assert data.val.labels[:5].tolist() == [9, 2, 1, 1, 6]
    assert data.facts.mean[0] / 255 == pytest.approx(0.286, abs=0.01)


def test_image_files_as_people_save_them(tmp_path):
    (folder := tmp_path / "a" / "deeper").mkdir(parents=True)
    grey = np.repeat([[40] * 8, [200] * 8], 8, 0).astype(np.uint8)
    plain, exif = Image.fromarray(grey), Image.Exif()
    exif[0x0112] = 6  # to be turned clockwise
    plain.rotate(90, expand=True).save(folder / "turned.JPEG", exif=exif, quality=100)
    plain.convert("CMYK").save(folder / "cmyk.tif")
    plain.convert("P").save(folder / "palette.png", transparency=bytes(range(256)))
    plain.convert("RGBA").save(folder / "misnamed.jpg", "PNG")
    for name in ("deep.png", "deep.pgm"):
        Image.fromarray(grey.astype(np.uint16) * 257).save(folder / name)
    for junk in ("a/._x.jpg", "a/Thumbs.db", "a/.cache/x.png", "__MACOSX/x.jpg", "empty/notes.txt"):
        (tmp_path / junk).parent.mkdir(exist_ok=True)
        (tmp_path / junk).write_text("junk")
    reader = ImageFolderReader(tmp_path)
    assert (reader.classes, reader.shape) == (["a"], (3, 16, 8))
    np.testing.assert_allclose(everything(reader)[0], np.broadcast_to(grey, (6, 3, 16, 8)), atol=1)
    plain.resize((20, 20)).save(folder / "square.bmp")
    with pytest.raises(UserError, match=r"square\.bmp is 20x20, .* set data\.size"):
        everything(ImageFolderReader(tmp_path))
    scaled = everything(ImageFolderReader(tmp_path, size=8, channels=1))[0]
    np.testing.assert_allclose(scaled[:, 0, [0, 7], 0], [[40, 200]] * 7, atol=2)
    with pytest.raises(UserError, match="over the limit"):
        ImageFolderReader(tmp_path, size=3000)
    plain.convert("F").save(folder / "float.tif")
    with pytest.raises(UserError, match=r"float\.tif .* no fixed range"):
        everything(ImageFolderReader(tmp_path, size=8))


def test_a_folder_streams_mixed_and_in_parallel_and_a_corrupt_image_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(images, "_BLOCK_IMAGES", 6)
    monkeypatch.setattr(image_folder, "_PARALLEL_FROM", 0)
    write_classes(tmp_path / "Train", 20)
    write_classes(tmp_path / "test", 1)
    data = ImageDataModule(tmp_path, batch_size=6, buffer_size=12)
    workers, fitted = set(), image_folder.fitted

    def watched(*arguments):
        workers.add(threading.current_thread().name)
        return fitted(*arguments)

    monkeypatch.setattr(image_folder, "fitted", watched)
    with threads(2):
        batches = list(data.train_dataloader())
    assert workers == {"torchnerv-decode_0", "torchnerv-decode_1"}
    inputs, targets = (torch.cat([batch[key] for batch in batches]) for key in batches[0])
    assert (inputs.dtype, len(inputs.unique(dim=0)), len(targets[:12].unique())) == (
        torch.uint8,
        60,
        3,
    )
    colours = torch.tensor([COLOURS[name] for name in data.facts.classes])
    assert (inputs.float().mean((2, 3)) - colours[targets]).abs().max() < 10
    (bad := tmp_path / "Train" / "red" / "7.png").write_bytes(bad.read_bytes()[:90])
    with pytest.raises(UserError, match=r"red/7\.png is corrupt"):
        list(data.train_dataloader())


def test_splits_and_classes(tmp_path):
    data = ImageDataModule(folder := write_classes(tmp_path / "all"), val_fraction=0.25)
    assert (len(data.val.chosen), len({*data.train.chosen, *data.val.chosen})) == (6, 24)
    assert ImageDataModule(folder.rename(tmp_path / "moved"), val_fraction=0.25).same_split(
        data.state_dict()
    )
    other = write_classes(tmp_path / "other", 1)
    (other / "=blue" / "0.png").unlink()
    assert ImageDataModule(tmp_path / "moved", other).val.labels.tolist() == [1, 2]
    (other / "red").rename(other / "pink")
    with pytest.raises(UserError, match="'pink', which training did not have"):
        ImageDataModule(tmp_path / "moved", other)
    with pytest.raises(UserError, match="must have a folder for each class"):
        ImageDataModule(other / "pink")
    with pytest.raises(UserError, match=r"data\.path=\.\.\. is required"):
        ImageDataModule()


@pytest.mark.parametrize(("mode", "ink"), [("RGBA", 0), ("LA", 0), ("RGBA", 255)])
def test_a_drawing_on_a_transparent_ground_stays_visible(tmp_path, mode, ink):
    (tmp_path / "a").mkdir()
    stroke, drawing = 255 * np.eye(4, dtype=np.uint8), Image.new("L", (4, 4), ink).convert(mode)
    drawing.putalpha(Image.fromarray(stroke))
    drawing.save(tmp_path / "a" / "x.png")
    found = ImageFolderReader(tmp_path, channels=1)[0]["inputs"][0, 0]
    np.testing.assert_equal(found, stroke if ink else 255 - stroke)


def test_a_picture_that_cannot_be_read_is_not_left_out(tmp_path):
    write_classes(tmp_path, 1)
    (tmp_path / "red" / "0.HEIC").touch()  # beside its converted copy
    assert len(ImageFolderReader(tmp_path).keys) == 3
    (tmp_path / "red" / "1.HEIC").touch()
    with pytest.raises(UserError, match=r"1\.HEIC is in a format that cannot be read"):
        ImageFolderReader(tmp_path)


def test_a_third_folder_is_the_test_set(tmp_path):
    write_classes(tmp_path / "train", 1)
    write_classes(tmp_path / "Test", 2)
    assert ImageDataModule(tmp_path).test is None  # it validates
    write_classes(tmp_path / "val", 3)
    assert [len(batch["targets"]) for batch in ImageDataModule(tmp_path).test_dataloader()] == [6]


def test_no_images_are_silently_dropped_or_shared(tmp_path):
    for name in ("train", "car"):
        write_classes(tmp_path / name, 1)
    with pytest.raises(UserError, match="may be a class or a set of classes"):
        ImageDataModule(tmp_path)
    write_classes(tmp_path / "dev", 1)
    with pytest.warns(UserWarning, match="and not .*car"):
        assert ImageDataModule(tmp_path).val.source == str(tmp_path / "dev")
    with pytest.raises(UserError, match="would be trained on"):
        ImageDataModule(tmp_path / "car", write_classes(tmp_path / "car" / "held", 1))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
def test_16_bits_are_kept_also_where_only_the_lower_ones_are_used(tmp_path, suffix):
    for number in range(20):
        (folder := tmp_path / "ab"[number % 2]).mkdir(exist_ok=True)
        Image.fromarray(np.full((8, 8), number, np.uint16)).save(folder / f"{number}.{suffix}")
    for options in ({}, {"size": 4, "channels": 1}):
        data = ImageDataModule(tmp_path, val_fraction=0.3, **options)
        found = np.concatenate([everything(part)[0] for part in (data.train, data.val)])
        np.testing.assert_allclose(np.sort(found.mean((1, 2, 3))) * 257, range(20), atol=1e-3)
        assert data.facts.std[0] == pytest.approx(np.std(range(20)) / 257, rel=0.3)
    stored = type(data.facts)(**{k: v for k, v in vars(data.facts).items() if k != "deep"})
    assert everything(ImageDataModule(val_path=tmp_path, facts=stored).val)[0].dtype == np.uint8
