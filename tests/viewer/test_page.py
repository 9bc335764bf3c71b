"""The page, in Chromium, with no network."""

import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from ascend_compile.report import Remark, Report, Setting
from ascend_compile.viewer.folder import Folder
from ascend_compile.viewer.history import History, Line, Piece, Snapshot
from ascend_compile.viewer.page import draw_layers, render
from tests.compiling import Block, rms


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers, self.weight = (
            torch.nn.ModuleList(Block() for _ in range(5)),
            torch.nn.Parameter(torch.ones(64)),
        )

    def forward(self, x, residual):
        for layer in self.layers:
            x, residual = layer(x, residual)
        return rms(x + self.weight, self.weight)


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dump")
    options = {"dump_dir": folder, "cache_dir": folder / "cache", "executor": "torchair"}
    with torch.no_grad():
        compiled = torch.compile(Model(), backend="ascend", options=options)
        for _ in range(2):
            compiled(torch.randn(3, 64), torch.randn(3, 64))
    return (folder / "index.html").as_uri()


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "the page's tests need Chromium on PATH"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    page, problems = browser.new_context(offline=True, color_scheme="light").new_page(), []
    page.on("pageerror", problems.append)
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda request: request.url.startswith("file:") or problems.append(request.url))
    yield page
    page.context.close()
    assert not problems


def test_layers_fold_and_fused_regions_are_marked_on_both_sides(page, url):
    page.goto(url)
    expect(page.locator(".bar [aria-current]")).to_have_text("piece 0, layers.0 x 5")
    expect(page.locator(".panes h2")).to_have_text(["Before: 12 launches", "After: 4 launches"])
    for side in "before", "after":
        rules = page.locator(f"svg[data-side={side}] .region").all_text_contents()
        assert sorted(rules) == ["add_rms_norm", "linear", "linear", "swiglu"]


def test_a_click_shows_shapes_dtype_and_source_and_gives_a_link(page, url):
    page.goto(url)
    page.locator(".node", has_text="silu").click()
    for _ in "clicked", "linked":
        for text in "f32[3, 128]", "compiling.py:", "torch.nn.functional.silu(gate)", "swiglu":
            expect(page.locator("aside")).to_contain_text(text)
        expect(page.locator(".region.selected")).to_have_count(2)
        page.reload()


def test_each_pass_is_a_diff(page, url):
    page.goto(f"{url}#view=passes")
    page.get_by_role("link", name="swiglu", exact=True).click()
    expect(page.locator(".added", has_text="ops.swiglu(")).to_be_visible()
    page.locator(".removed", has_text="aten.silu(").click()
    expect(page.locator("aside h2")).to_have_text("aten.silu")


def test_misses_settings_graphs_and_time_by_keyboard(page, url):
    page.goto(url)
    for key, texts in {
        "3": ["broadcasts or mixes dtypes", "Give both terms of the add one shape"],
        "4": ["tracing to ATen", "FULL", "KiB"],
        "5": ["torchair runs only on Ascend"],
    }.items():
        page.keyboard.press(key)
        for text in texts:
            expect(page.locator("main")).to_contain_text(text)
    page.keyboard.press("1")
    expect(page.locator("svg")).to_have_count(2)
    page.keyboard.press("j")
    expect(page.locator(".node.selected")).to_have_count(1)


def test_search_leads_to_a_node(page, url):
    page.goto(f"{url}#view=settings")
    page.keyboard.press("/")
    page.keyboard.type("ATEN.RSQRT")
    page.keyboard.press("Enter")
    expect(page.locator(".node.selected")).to_have_text("rsqrt")


def test_themes(page, url):
    page.goto(url)
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 28)")
    page.keyboard.press("t")
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")


def test_a_link_to_nothing_still_opens(page, url):
    page.goto(f"{url}#view=constructor&layer=99&pass=x&side=nodes&node=absent")
    expect(page.locator("svg")).to_have_count(2)


def test_names_paths_and_source_stay_text(page, tmp_path):
    text = '</script><!-- $data "><img src=x onerror=alert(1)>'
    lines = [Line("x", "input", "", [], text, 0), Line(text, text, text, ["x"], text, 1, text)]
    pieces = [Piece(0, History([Snapshot("trace", "aten", lines)], {text: [text, text]}, 0), None)]
    report = Report(text, text, [Setting(text, text, text, text)], [Remark(text, "missed", text, text)])
    Folder(tmp_path).write_page(render(report, pieces, draw_layers(pieces)))
    page.goto((tmp_path / "index.html").as_uri())
    page.locator(".node.missed").first.click()
    expect(page.locator("aside h2")).to_have_text(text)
    for key in "35":
        page.keyboard.press(key)
        expect(page.locator("main td").first).to_have_text(text)
    assert page.locator("h1").text_content() == text and not page.locator("img").count()
