import os
import subprocess
import sys

import pytest
import torch

from conceptwatch.sampling.store import ImageStore, encode
from conceptwatch.tasks.forms import read_images

MEAN, DEVIATION = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]
FORMS = {
    "bytes": (lambda x: x, 1),
    "scaled": (lambda x: x / 255, 1),
    "normalised": (lambda x: (x / 255 - MEAN) / DEVIATION, 1),
    "dark": (lambda x: (x // 3 / 255 - MEAN) / DEVIATION, 1),
    "constant": (lambda x: 0.3 + 0.0 * x, 1),
    "double": (lambda x: x.double() / 255, 1),
    "channels last": (lambda x: (x / 255).permute(1, 2, 0).contiguous().permute(2, 0, 1), 1),
    "bfloat16": (lambda x: torch.randn(x.shape).bfloat16(), 2),
    "16 bits": (lambda x: x.short() * 100, 2),
    "noise": (lambda x: torch.randn(x.shape), 4),
}


@pytest.mark.parametrize("name", FORMS)
def test_an_image_comes_back_exactly_and_takes_little_room(name):
    convert, bytes_a_value = FORMS[name]
    image, store = convert(torch.randint(256, (3, 200, 300), dtype=torch.uint8)), ImageStore(1e-5)
    [record] = encode(read_images([image]))
    store.write(b"key", record)
    [loaded] = store.load([b"key"], image.device).images
    assert loaded.dtype == image.dtype and torch.equal(loaded, image)
    assert len(record[1]) < 1.05 * bytes_a_value * image.numel()


SPILL = """
import os, re, resource, signal, torch
import conceptwatch as cw
from conceptwatch.sampling.store import ImageStore
from tests.bias.worlds import Segmenter, Watched, batches, scenes
from tests.callbacks.training import trainer_with

def spilled():
    links = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
    own = [f for f in links if os.path.exists(f) and os.environ["TMPDIR"] in os.readlink(f)]
    return sum(os.stat(f).st_size for f in own)

def resident():
    return 1024 * int(re.search(r"VmRSS:\\s+(\\d+)", open("/proc/self/status").read())[1])

store, before = ImageStore(0.05), resident()
for number in range(300):
    store.write(str(number).encode(), (b"", os.urandom(10**6)))
assert resident() - before < 0.05e9 and spilled() > 0.25e9
assert not [name for name in os.listdir(os.environ["TMPDIR"]) if "etilqs" in name]
store.close()
assert spilled() == 0

# The disk is full in the second epoch.
class Filling(Watched):
    def on_validation_start(self):
        limit = 200_000 if self.current_epoch == 1 else resource.RLIM_INFINITY
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, resource.RLIM_INFINITY))

    def on_train_epoch_end(self):
        print("alerts", len(monitor.alerts), "spilled", spilled())

signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
monitor, data = cw.ContextBiasMonitor(concepts=False, memory_gb=1e-4), batches(scenes(200))
trainer_with(monitor, max_epochs=3, limit_train_batches=1).fit(
    Filling(Segmenter(), [0.7] * 3), data, data
)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_what_spills_is_removed_and_a_full_disk_costs_one_measurement(tmp_path, pytestconfig):
    (tmp_path / "spill").mkdir()
    names = {"TMPDIR": str(tmp_path / "spill"), "PYTHONPATH": str(pytestconfig.rootpath)}
    run = subprocess.run(
        [sys.executable, "-c", SPILL], env=os.environ | names, capture_output=True, text=True
    )
    assert run.returncode == 0, run.stderr
    lines = [line for line in run.stdout.splitlines() if line.startswith("alerts")]
    assert lines == [f"alerts {count} spilled 0" for count in (1, 0, 1)]
    assert run.stderr.count("lost the figures") == 1 and "set TMPDIR" in run.stderr
