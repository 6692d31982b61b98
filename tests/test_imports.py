"""Nothing heavy is imported before it is needed."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import conceptwatch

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


def test_no_files_import_each_other():
    root, imports = Path(conceptwatch.__file__).parent, {}
    for file in root.rglob("*.py"):
        relative = (
            n for n in ast.walk(ast.parse(file.read_text("utf-8"))) if getattr(n, "level", 0)
        )
        stems = [file.parents[n.level - 1].joinpath(*(n.module or "").split(".")) for n in relative]
        own = {stem / "__init__.py" if stem.is_dir() else stem.with_suffix(".py") for stem in stems}
        imports[file] = own - {file}
    assert len([*TopologicalSorter(imports).static_order()]) == len(imports) > 100
