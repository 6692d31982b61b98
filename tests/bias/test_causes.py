"""What an alert names, and the files in which a colleague can find its images."""

import csv
import json

import pytest
import torch
from torch import nn

import conceptwatch as cw

from .worlds import BOAT, NAMES, Segmenter, batches, scenes


class SharedOut(Segmenter):
    """The boat's cue passes through ``copies`` of 64 channels, each with an equal part."""

    def __init__(self, copies):
        super().__init__(0.8)
        self.features, self.concepts = nn.Conv2d(4, 64, 1, bias=False), nn.Identity()
        self.features.weight.data = torch.zeros(64, 4, 1, 1)
        self.features.weight.data[[0, 1, 2], [0, 1, 3]] = 1
        self.features.weight.data[3 : 3 + copies, 2] = 1 / copies

    def probabilities(self, images):
        found = self.features(images)
        cue = found[:, 3:].sum(1).mean((1, 2), keepdim=True)
        return 0.9 * torch.stack([found[:, 0] * (0.2 + 0.8 * cue), found[:, 1], found[:, 2]], 1)


def test_each_named_concept_has_its_true_share():
    [alert] = cw.audit(SharedOut(2), batches(scenes()), NAMES, layers="features").alerts
    shares = {each.index: each.restored for each in alert.concepts}
    assert shares == pytest.approx({3: 0.5, 4: 0.5}, abs=0.02) and alert.restored_by_chance == 0


def test_a_cause_that_is_spread_thin_names_none():
    [alert] = cw.audit(SharedOut(60), batches(scenes()), NAMES, layers="features").alerts
    assert alert.concepts == () and alert.restored == pytest.approx(0.1, abs=0.02)
    assert "spread" in str(alert)


@pytest.mark.parametrize(
    ("key", "value", "name"),
    [
        ("file_name", lambda n: f"={n},é.png", lambda n: f"'={n},é.png"),
        ("image_id", lambda n: 1000 + n, lambda n: f"image_id {1000 + n}"),
        ("weight", lambda n: 0.5, lambda n: f"image {n % 8} of batch {n // 8}"),
    ],
)
def test_the_swaps_name_their_images(key, value, name, tmp_path):
    data = [{"image": i, "mask": m, key: value(n)} for n, (i, m) in enumerate(scenes())]
    result = cw.audit(Segmenter(), torch.utils.data.DataLoader(data, 8), NAMES, concepts=False)
    result.save(tmp_path / "swaps.csv")
    with (tmp_path / "swaps.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [r for r in csv.DictReader(file) if (r["name"], r["test"]) == ("boat", "background")]
    with_boat, without = ({name(n) for n in range(first, 60, 2)} for first in (0, 1))
    assert len(rows) == result.verdicts[BOAT].swaps
    for row in rows:
        assert {row["image"], row["control_image"]} <= with_boat
        assert row["foreign_image"] in without
        assert float(row["foreign"]) / float(row["control"]) == pytest.approx(0.4, abs=0.02)


def test_both_files_name_the_checkpoint_and_the_version(tmp_path):
    result = cw.audit(Segmenter(), batches(scenes()), NAMES, concepts=False)
    for name in ("report.json", "report.html"):
        result.save(tmp_path / name, checkpoint="best-7.ckpt")
    report = json.loads((tmp_path / "report.json").read_bytes())
    assert (report["checkpoint"], report["conceptwatch"]) == ("best-7.ckpt", cw.__version__)
    assert "best-7.ckpt" in (tmp_path / "report.html").read_text("utf-8")
