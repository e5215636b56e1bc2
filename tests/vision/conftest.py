import numpy as np
import pytest
import tomli_w
from PIL import Image


def stripes(kind, random, size=12):
    """Draw horizontal or vertical bars, whose class no crop or flip changes."""
    bars = np.tile((np.arange(size) % 4 < 2) * 160, (size, 1)) + random.integers(
        90, size=(size, size)
    )
    return Image.fromarray((bars.T if kind == "lying" else bars).astype(np.uint8))


@pytest.fixture(scope="session")
def image_config(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for split, count in (("train", 60), ("test", 20)):
        for kind in ("lying", "standing"):
            (folder / split / kind).mkdir(parents=True)
            for number in range(count):
                stripes(kind, random).save(folder / split / kind / f"{number}.png")
    training = {"optimizer": "sgd", "learning-rate": 0.3, "batch-size": 30, "epochs": 2}
    config = {
        "rounds": 2,
        "device": "cpu",
        "strategy": {"name": "central"},
        "data": {"train": "train", "test": "test", "labels": ["lying", "standing"]},
        "clients": {"count": 3, "models": ["mlp"], "threads": 1, **training},
        "tracking": {"report": False},
    }
    (folder / "images.toml").write_text(tomli_w.dumps(config))
    return folder / "images.toml"


@pytest.fixture(scope="session")
def run_on_images(run_locally, image_config):
    return lambda *overrides: run_locally(*overrides, config=image_config)
