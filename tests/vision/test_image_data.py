import io
import shutil
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

from fedsyn import InputError, load_config
from fedsyn.config.schema import DataConfig
from fedsyn.data.images import pixels
from fedsyn.data.images.pixels import ImageFormat
from fedsyn.data.tasks import load_task

ARRAYS = np.random.default_rng(0).integers(256, size=(6, 28, 28), dtype=np.uint8)


def everything(examples):
    return examples.images.read(np.arange(len(examples)))


def test_a_builtin_task_reads_the_hubs_layout(tmp_path, monkeypatch):
    def png(array):
        Image.fromarray(array).save(file := io.BytesIO(), "png")
        return {"bytes": file.getvalue(), "path": None}

    (tmp_path / "mnist").mkdir()
    for split in ("train", "test"):
        table = pa.table({"image": list(map(png, ARRAYS)), "label": [0, 1, 2, 2, 1, 0]})
        pq.write_table(table, tmp_path / "mnist" / f"{split}.parquet")
    monkeypatch.setenv("FEDSYN_DATA_DIR", str(tmp_path))
    task = load_task(DataConfig(name="mnist"), 0)
    assert (everything(task.train)[:, 0] == ARRAYS).all()
    assert task.train.take([4, 2]).labels.tolist() == [1, 2]
    assert (everything(task.train.take([4, 2]))[:, 0] == ARRAYS[[4, 2]]).all()


def test_streaming_with_workers_gives_the_same_images(image_config, monkeypatch):
    rows = np.array([7, 3, 3, 100])
    kept = load_task(load_config(image_config).data, 0).train.images
    monkeypatch.setattr(pixels, "MAX_KEPT_BYTES", 0)
    streamed = load_task(load_config(image_config, ["data.workers=3"]).data, 0).train.images
    assert (streamed.read(rows) == kept.read(rows)).all()
    assert kept.read(rows).shape == (4, 1, 12, 12)


def test_rotated_padded_and_converted_images_give_the_same_pixels():
    upright, format = Image.fromarray(ARRAYS[0]), ImageFormat(1, 28)
    turned = upright.transpose(Image.Transpose.ROTATE_90)
    (exif := Image.Exif())[0x0112] = 6
    turned.save(file := io.BytesIO(), "png", exif=exif)
    wide = Image.fromarray(np.pad(ARRAYS[0], [(0, 0), (5, 5)]))
    deep = Image.fromarray(ARRAYS[0].astype(np.uint16) * 257)
    for image in (Image.open(file), wide, deep, upright.convert("RGBA"), upright.convert("P")):
        assert (format.fit(image)[0] == ARRAYS[0]).all()


def test_stray_files_are_counted_and_an_unknown_class_is_named(image_config, tmp_path):
    folder = shutil.copytree(image_config.parent / "test", tmp_path / "test")
    for stray in (".DS_Store", "lying/Thumbs.db"):
        (folder / stray).touch()
    data = load_config(image_config, [f"data.test={folder}"]).data
    assert "skipped 1 file(s)" in load_task(data, 0).notes[0]
    (folder / "lying").rename(folder / "flat")
    with pytest.raises(InputError, match="the class 'flat'"):
        load_task(data, 0)


OWN = """
import numpy as np
from torch import nn

def rows(split):
    random = np.random.default_rng(len(split))
    images = random.integers(99, size=(60, 8, 8, 3), dtype="uint8")
    return [(image + 150 * (n % 2), n % 2) for n, image in enumerate(images)]

def network(channels, size, classes):
    layers = nn.Conv2d(channels, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.Flatten()
    return nn.Sequential(*layers, nn.Linear(8 * (size - 2) ** 2, classes))
"""


def test_a_users_model_and_data_plug_in_and_batch_norm_is_replaced_on_request(
    run_locally, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_images.py").write_text(OWN)
    own = [
        "data.name=own_images:rows",
        "clients.models=own_images:network",
        "data.labels=[0, 1]",
    ]
    quick = ["rounds=1", "clients.epochs=8", "clients.learning-rate=0.02", "tracking.report=false"]
    private = [
        *own,
        *quick,
        "strategy.name=central",
        "privacy.reproducible=true",
        "privacy.epsilon=50",
    ]
    with pytest.raises(InputError, match="replace-batch-norm"):
        run_locally(*private, config="cpu/d2p2")
    with pytest.raises(InputError, match=r"data\.validation"):
        run_locally(*private, "data.score-on=validation", config="cpu/d2p2")
    result = run_locally(
        *private, "clients.replace-batch-norm=true", config="cpu/d2p2"
    ).read_result()
    assert result["accuracy"] > 0.9 and result["data"]["train_sha256"] is None
