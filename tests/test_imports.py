"""Nothing heavy is imported before it is needed."""

import subprocess
import sys

STEPS = """
import sys

def absent(*names):
    assert not sys.modules.keys() & set(names), sys.modules.keys() & set(names)

import conceptwatch as cw
absent("torch", "numpy")
cw.explain, cw.flip_curves, cw.cam.crown_cam
absent("lightning", "pytorch_lightning", "torchmetrics", "tensorboard", "matplotlib", "zennit")
cw.ContextBiasMonitor(), cw.FaithfulnessMonitor(), cw.CAMMonitor()
absent("crp", "tensorflow", "ultralytics")
"""


def test_each_name_imports_only_what_it_needs():
    subprocess.run([sys.executable, "-c", STEPS], check=True)
