"""The Concepts tab, in the real TensorBoard and a real browser."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from playwright.sync_api import expect

import conceptwatch as cw
from benchmarks.browser import chromium, concepts_tab, tensorboard
from tests.bias.worlds import Additive, Watched, batches, scenes
from tests.callbacks.training import trainer_with

pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") or os.environ.get("CI")), reason="needs Debian's chromium package"
)
expect.set_options(timeout=30_000)
BOAT = "<img src=x onerror=alert(1)>"
NAMES = ["a/b", BOAT, "a|b", "木"]


def train(folder, name, reliances, *monitors):
    torch.manual_seed(0)
    monitor = cw.ContextBiasMonitor(NAMES, layers="concepts", objects_per_class=4, max_swaps=80)
    options = {"max_epochs": len(reliances), "limit_train_batches": 1}
    trainer = trainer_with(
        monitor, *monitors, logger=TensorBoardLogger(folder, name, ""), **options
    )
    data = batches(scenes(40, "water", dogs=3))
    trainer.fit(Watched(Additive(), reliances), data, data)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    train(folder, "fixed", [0])
    # More epochs than the ten that TensorBoard keeps of one tag.
    others = (
        cw.FaithfulnessMonitor(layers="concepts", objects=3),
        cw.CAMMonitor(layers="concepts", images=1),
    )
    train(folder, "biased", [0] + [1] * 11, *others)
    return folder


@pytest.fixture(scope="module")
def browser():
    with chromium() as page:
        yield page.context.browser


@pytest.fixture
def page(browser):
    """No script error, no dialog from injected markup, and no request to another host."""
    page, faults = browser.new_page(), []
    page.on(
        "pageerror", lambda error: faults.append(error) if "conceptwatch" in error.stack else None
    )
    page.on("dialog", faults.append)
    page.on(
        "request",
        lambda r: r.url.startswith(("http://127.0.0.1", "data:", "blob:")) or faults.append(r.url),
    )
    yield page
    page.close()
    assert faults == []


@pytest.fixture(scope="module", params=["true", "false"], ids=["rust reader", "python reader"])
def address(logs, request):
    with tensorboard(
        logs, "--path_prefix", "/behind/proxy", "--load_fast", request.param
    ) as address:
        yield address


def test_from_the_overview_to_the_background_concept_by_keyboard(address, page):
    tab, asked = concepts_tab(page, address), []
    page.on("request", lambda request: asked.append(request.url))
    expect(tab.locator("output").first).to_have_text("epoch 11, step 12")
    expect(tab.locator("tbody .link")).to_have_text(
        [BOAT, re.compile("a.b"), re.compile("a.b"), "木"]
    )
    assert set(tab.locator("tbody .link").all_inner_texts()) == set(NAMES)
    expect(tab.locator("tbody .badge")).to_have_text(["alert", "clean", "clean", "not testable"])
    assert not any("picture" in url or "atlas" in url for url in asked)

    tab.locator(".banner").focus()
    page.keyboard.press("Enter")
    expect(tab.locator("h2")).to_contain_text(BOAT)
    expect(tab.locator("figcaption").nth(2)).to_contain_text("foreign background: 0.")
    page.keyboard.press("Tab")
    card = tab.locator(".card:focus")
    expect(card).to_contain_text(re.compile(r"concepts #2carries the alert.*context 1\.00"))
    expect(card.locator("img")).to_have_count(5)
    for image in card.locator("img").all():
        expect(image).not_to_have_js_property("naturalWidth", 0)
    page.keyboard.press("Escape")
    expect(tab.locator(".link:focus")).to_have_text(BOAT)

    tab.get_by_label("Run: validation").press("Home")
    expect(tab.locator("output").first).to_have_text("epoch 0, step 1")
    expect(tab.locator(".banner")).to_have_count(0)


def test_two_runs_side_by_side_and_the_other_monitors(address, page):
    tab = concepts_tab(page, address)
    expect(tab.locator("option", has_text="fixed")).to_have_count(2)
    tab.locator("select").first.select_option("biased")
    tab.locator("select").last.select_option("fixed")
    expect(tab.locator("tbody tr:first-child .badge")).to_have_text(["alert", "clean"])
    tab.get_by_role("button", name="Faithfulness").click()
    expect(tab.locator(".column").first.locator("polyline")).to_have_count(4)
    expect(tab.locator(".column").last).to_contain_text("cw.FaithfulnessMonitor()")
    tab.get_by_role("button", name="Activation maps").click()
    expect(tab.locator("figcaption").nth(1)).to_contain_text("score_cam: FG")
    for theme, colour in (("Dark", "rgb(48, 48, 48)"), ("Light", "rgb(255, 255, 255)")):
        page.locator("app-header-dark-mode-toggle button").click()
        page.get_by_role("menuitem", name=theme).click()
        expect(tab.locator("body")).to_have_css("background-color", colour)


def test_it_says_what_to_add_and_then_follows_a_live_run(tmp_path, page):
    with tensorboard(tmp_path) as address:
        tab = concepts_tab(page, address)
        expect(tab.locator("pre")).to_contain_text("cw.ContextBiasMonitor()")
        train(tmp_path, "live", [0])
        expect(tab.locator("output").first).to_have_text("epoch 0, step 1")
        train(tmp_path, "live", [0, 1])
        expect(tab.locator(".banner")).to_contain_text(f"{BOAT} loses")


def test_a_second_loader_has_rows_and_pictures_of_its_own(tmp_path, page):
    class TwoLoaders(Watched):
        def validation_step(self, batch, batch_idx, dataloader_idx):
            pass

    wet = [(image.index_fill(0, torch.tensor(2), 1), mask) for image, mask in scenes()]
    trainer = trainer_with(
        cw.ContextBiasMonitor(NAMES, layers="concepts", objects_per_class=2),
        logger=TensorBoardLogger(tmp_path),
    )
    trainer.validate(TwoLoaders(Additive(1)), [batches(wet), batches(scenes())], verbose=False)
    with tensorboard(tmp_path) as address:
        tab = concepts_tab(page, address)
        expect(tab.locator("tbody .link")).to_have_count(6)
        tab.locator(".banner").click()
        expect(tab.locator("h2")).to_contain_text(f"{BOAT} (loader 1)")
        expect(tab.locator("figcaption").nth(2)).to_contain_text("foreign background: 0.")
        expect(tab.locator(".card.carrier")).to_have_count(1)


def test_event_files_of_format_1_open_whole(page):
    with tensorboard(Path(__file__).with_name("format-1")) as address:
        tab = concepts_tab(page, address)
        expect(tab.locator("tbody .badge")).to_have_text(["alert", "clean", "clean"])
        expect(tab.locator("tbody tr").first.locator("svg[role=img]")).to_have_count(1)
        tab.locator(".banner").click()
        expect(tab.locator(".sentence")).to_contain_text("boat loses 70% of its score")
        expect(tab.locator("figure img")).to_have_count(9)
        expect(tab.locator("figure img").last).not_to_have_js_property("naturalWidth", 0)


def test_tensorboard_does_not_have_to_import_torch():
    code = "import sys, conceptwatch.board.plugin; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
