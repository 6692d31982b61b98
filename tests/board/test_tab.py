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
from tests.bias.worlds import Additive, Detector, Watched, batches, boxed, scenes
from tests.callbacks.training import trainer_with

pytestmark = pytest.mark.skipif(
    not (shutil.which("chromium") or os.environ.get("CI")), reason="needs Debian's chromium package"
)
expect.set_options(timeout=30_000)
BOAT = "<img src=x onerror=alert(1)>"
NAMES = ["a/b", BOAT, "a|b", "木"]


def train(folder, name, reliances, *monitors, names=NAMES):
    torch.manual_seed(0)
    monitor = cw.ContextBiasMonitor(names, layers="concepts", objects_per_class=4, max_swaps=80)
    options = {"max_epochs": len(reliances), "limit_train_batches": 1}
    trainer = trainer_with(
        monitor, *monitors, logger=TensorBoardLogger(folder, name, ""), **options
    )
    data = batches(scenes(40, "water", dogs=3))
    trainer.fit(Watched(Additive(), reliances), data, data)


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("logs")
    train(folder, "reordered", [0], names=NAMES[::-1])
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
        lambda r: (
            r.url.startswith(("http://127.0.0.1", "data:", "blob:", "file:"))
            or faults.append(r.url)
        ),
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
    card = tab.locator(".card.carrier").first
    expect(card).to_contain_text(re.compile(r"#2carries the alert\d+% of the loss.*usual"))
    for image in card.locator("img").all():
        image.scroll_into_view_if_needed()
        expect(image).not_to_have_js_property("naturalWidth", 0)
    card.locator("button").last.press("Enter")
    assert tab.locator("dialog img").bounding_box()["width"] > 400
    page.keyboard.press("Escape")
    expect(tab.locator("dialog")).to_have_count(0)
    expect(tab.locator(".sentence")).to_contain_text("open since epoch 1.")
    expect(tab.locator(".history")).to_contain_text("threshold 10%")
    tab.locator(".beside g.drawn:has(title:text-matches('^concepts #0')) circle").click()
    expect(tab.locator(".card:focus h4")).to_contain_text("concepts #0")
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


def test_the_address_holds_the_view_and_back_leads_to_the_list(address, page):
    tab = concepts_tab(page, address)
    tab.locator("select").last.select_option("fixed")
    tab.get_by_label("Run: validation").fill("3")
    tab.locator(".banner").click()
    expect(tab.locator("h2")).to_have_count(2)
    page.reload()
    expect(tab.locator("h2")).to_have_text([f"{BOAT}alert", f"{BOAT}clean"])
    expect(tab.locator("output").first).to_have_text("epoch 3, step 4")
    page.go_back()
    expect(tab.locator("tbody tr:first-child .badge")).to_have_text(["alert", "clean"])


def test_runs_are_paired_by_class_name_each_under_its_picker(address, page):
    page.set_viewport_size({"width": 1280, "height": 800})
    tab = concepts_tab(page, address)
    tab.locator("select").last.select_option("reordered")
    columns = [tab.locator(".column").nth(place) for place in range(2)]
    expect(columns[1].locator("tbody .link").first).to_have_text(BOAT)
    expect(columns[1].locator("tbody .link")).to_have_text(
        columns[0].locator("tbody .link").all_inner_texts()
    )
    for place, column in enumerate(columns):
        left = tab.locator(".picker").nth(place).bounding_box()["x"]
        assert left == pytest.approx(column.bounding_box()["x"], abs=30)


def test_a_later_monitor_shows_up_and_the_focus_stays(tmp_path, page):
    logger, data = TensorBoardLogger(tmp_path), batches(scenes(40))

    def validate(monitor):
        trainer_with(monitor, logger=logger).validate(Watched(Additive(1)), data, verbose=False)

    validate(cw.ContextBiasMonitor(NAMES, concepts=False))
    with tensorboard(tmp_path) as address:
        tab = concepts_tab(page, address)
        tab.get_by_role("button", name="Activation maps").click()
        expect(tab.locator("main")).to_contain_text("no activation maps so far")
        validate(cw.CAMMonitor(layers="concepts", images=1))
        expect(tab.locator("figcaption").nth(1)).to_contain_text("score_cam: FG")
        tab.get_by_role("button", name="Classes").click()
        tab.locator(".link").last.focus()
        validate(cw.ContextBiasMonitor(NAMES, concepts=False, threshold=0.2))
        expect(tab.locator("main")).to_contain_text("threshold of 20%")
        expect(tab.locator(".link:focus")).to_have_count(1)


def test_it_recovers_when_tensorboard_is_back(logs, page):
    with tensorboard(logs, "--load_fast", "false") as address:
        tab = concepts_tab(page, address)
        expect(tab.locator("option", has_text="fixed")).to_have_count(2)
        tab.locator("select").first.select_option("biased")
        expect(tab.locator(".banner")).to_have_count(1)
    expect(tab.get_by_role("status").first).to_contain_text("does not answer")
    tab.locator("select").first.select_option("fixed")
    expect(tab.locator("tbody")).to_have_count(0)
    with tensorboard(logs, "--port", address.strip("/").rpartition(":")[2]):
        expect(tab.locator("tbody .badge").first).to_have_text("clean")


def test_a_detectors_html_file_opens_from_disk_with_all_monitors(page):
    names = ["</script><script>alert(1)</script>", BOAT, "<!--", "木"]
    monitors = (
        cw.ContextBiasMonitor(names, layers="concepts", objects_per_class=2),
        cw.FaithfulnessMonitor(layers="concepts", objects=3),
        cw.CAMMonitor(layers="concepts"),
    )
    trainer_with(*monitors).validate(Watched(Detector()), batches(boxed(scenes())), verbose=False)
    page.goto(Path(monitors[0].html_path).absolute().as_uri())
    expect(page.locator("tbody .link")).to_have_text([BOAT, "<!--"])
    expect(page.locator("body")).to_contain_text(f"conceptwatch {cw.__version__}")
    page.locator(".banner").click()
    expect(page.locator("figure img").first).not_to_have_js_property("naturalWidth", 0)
    expect(page.locator(".origin").first).to_contain_text("image ")
    page.get_by_role("button", name="Faithfulness").click()
    expect(page.locator("polyline")).to_have_count(4)
    page.get_by_role("button", name="Activation maps").click()
    expect(page.locator("figcaption").nth(1)).to_contain_text("crown_cam: FG")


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


def test_event_files_of_format_3_open_whole(page):
    with tensorboard(Path(__file__).with_name("format-3")) as address:
        tab = concepts_tab(page, address)
        tab.locator(".banner").click()
        expect(tab.locator("figcaption").nth(2)).to_contain_text("foreign background: 0.")
        expect(tab.locator(".card img").first).to_have_attribute("src", re.compile("picture"))
        tab.get_by_role("button", name="Faithfulness").click()
        expect(tab.locator("polyline")).to_have_count(4)
        tab.get_by_role("button", name="Activation maps").click()
        expect(tab.locator("figcaption").nth(1)).to_contain_text("score_cam: FG")


def test_tensorboard_does_not_have_to_import_torch():
    code = "import sys, conceptwatch.board.plugin; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
