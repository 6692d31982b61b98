from pathlib import Path

import pytest
import torch

from conceptwatch.relevance.rules import registry

DATA = Path(__file__).parents[2] / "shared" / "data"


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _reports_go_to_a_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _a_gpu_is_as_exact_as_the_cpu(monkeypatch):
    if torch.cuda.is_available():
        monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.fixture
def data():
    if not DATA.is_dir():
        pytest.skip("needs the CamVid and COCO samples in ../shared/data")
    return DATA


@pytest.fixture
def own_rules():
    """Rules registered in a test end with it."""
    tables = (registry.RULES, registry.MODULE_OPERATIONS)
    saved = [dict(table) for table in tables]
    yield
    for table, content in zip(tables, saved, strict=True):
        table.clear()
        table.update(content)
