"""The page, in Chromium, with no network."""

import re
import shutil

import pytest
import torch
from playwright.sync_api import expect, sync_playwright

from ascend_compile.report import Leftover, Remark, Report, Setting
from ascend_compile.timing.step import DecodeStep, StepPart, compare
from ascend_compile.timing.timeline import Bar, Timeline
from ascend_compile.timing.work import kind_of
from ascend_compile.viewer.folder import Folder
from ascend_compile.viewer.history import GraphSnapshot, History, Line, Piece
from ascend_compile.viewer.page import draw_layers, render
from tests.support.compiling import Block, rms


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
    expect(page.locator(".bar [aria-current]")).to_have_text("MLP x 5")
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


def open_made_up(page, folder, report, pieces=(), place=""):
    Folder(folder).write_page(render(report, pieces, draw_layers(pieces)))
    page.goto(f"{(folder / 'index.html').as_uri()}#{place}")


def middle(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_every_node_can_be_clicked_in_a_narrow_window_with_details_open(page, url):
    page.set_viewport_size({"width": 700, "height": 600})
    page.goto(url)
    page.locator(".node", has_text="silu").click()
    legend, graph = (
        page.get_by_text("Green regions").bounding_box(),
        page.locator(".canvas").last.bounding_box(),
    )
    assert legend["y"] >= graph["y"] + graph["height"] and graph["height"] > 150
    for node in page.locator("svg[data-side=after] .node").all():
        node.click(timeout=3000)


def test_a_miss_is_marked_and_linked_though_a_smaller_rule_fused_its_line(page, url):
    page.goto(f"{url}#view=misses")
    page.locator("main td a").first.click()
    expect(page.locator(".node.selected.missed")).to_be_in_viewport()
    expect(page.locator("aside")).to_contain_text("Fused byrms_norm")
    expect(page.locator("svg[data-side=after] .node.missed")).not_to_have_count(0)


def test_a_miss_is_marked_only_in_the_pieces_that_have_it(page, tmp_path):
    lines = [Line("n", op, "", [], "f16[T]", 1, "model.py:1") for op in ("aten.mul", "aten.add")]
    pieces = [
        Piece(i, History([GraphSnapshot("trace", "aten", [line])], {}, 0), None)
        for i, line in enumerate(lines)
    ]
    report = Report("A2", "m", [], [Remark("rule", "missed", "why", "model.py:1", piece=1)])
    open_made_up(page, tmp_path, report, pieces)
    expect(page.locator(".node:not(.missed)")).to_have_text(["mul", "mul"])
    page.keyboard.press("3")
    page.get_by_role("link", name="model.py:1").click()
    expect(page.locator(".node.selected.missed")).to_have_text("add")


def test_every_node_has_a_number_of_launches_and_inputs_that_are_drawn(page, url):
    page.goto(url)
    inputs = set()
    for node in page.locator("svg[data-side=before] .node").all():
        node.dispatch_event("click")
        expect(node).to_have_class(re.compile("selected"))
        expect(page.locator("dt:text-is('Launches') + dd")).to_have_text(re.compile(r"^\d+$"))
        inputs |= {link.get_attribute("href") for link in page.locator("aside dd a").all()}
    assert inputs <= {node.get_attribute("href") for node in page.locator(".node").all()}
    page.goto(f"{url}#view=graph&node=getitem")
    expect(page.locator(".node.selected")).to_contain_text("chunk")


def test_zoom_keeps_the_selection_and_a_drag_moves_the_graph(page, url):
    page.goto(url)
    node, svg = page.locator(".node", has_text="silu"), page.locator("svg").first
    node.click()
    expect(page.locator("aside")).to_contain_text("silu")
    width = svg.bounding_box()["width"]
    for _ in range(7):
        page.get_by_role("button", name="Zoom in").click()
    assert svg.bounding_box()["width"] > 4 * width
    expect(node).to_be_in_viewport()

    address, (x, y) = page.url, middle(node)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + 30, y + 60, steps=4)
    page.mouse.up()
    assert middle(node) == pytest.approx((x + 30, y + 60), abs=2)
    assert (page.url, page.evaluate("String(getSelection())")) == (address, "")
    page.get_by_role("button", name="Reset the zoom").click()
    assert svg.bounding_box()["width"] == pytest.approx(width)


def test_j_and_k_cross_between_before_and_after(page, url):
    page.goto(url)
    page.locator("svg[data-side=before] .node").last.click()
    for key, side in ("j", "after"), ("k", "before"):
        expect(page.locator(".node.selected")).to_have_count(1)
        page.keyboard.press(key)
        expect(page.locator(f"svg[data-side={side}] .node.selected")).to_have_count(1)


def test_a_new_view_has_the_focus_starts_at_its_top_and_scrolls_by_page(page, tmp_path):
    many = [f"name_{i}" for i in range(80)]
    report = Report(
        "A2", "m", [Setting(n, 1, 1) for n in many], [Remark(n, "fused", None, None) for n in many]
    )
    open_made_up(page, tmp_path, report)
    for tab in "Settings", "Misses":
        page.get_by_role("link", name=tab).press("Enter")
        expect(page.locator("#tabs [aria-current]")).to_contain_text(tab)
        expect(page.get_by_role("link", name=tab)).to_be_focused()
        expect(page.get_by_text("name_0")).to_be_in_viewport()
        page.keyboard.press("PageDown")
        expect(page.get_by_text("name_0")).not_to_be_in_viewport()


def test_no_name_or_number_breaks_in_a_table(page, tmp_path):
    page.set_viewport_size({"width": 1366, "height": 768})
    name, words = "prefill_cudagraph_capture_token_sizes", "a long reason " * 30
    sizes = list(range(1000, 1100))
    remark = Remark("matmul_reduce_scatter", "missed", words, "modeling_qwen3_moe.py:1234", advice=words)
    open_made_up(page, tmp_path, Report("A2", "m", [Setting(name, sizes, sizes, words)], [remark] * 1000))
    broken_words = """() => [...document.querySelectorAll("td, td *")].flatMap(cell => [...cell.childNodes])
        .filter(node => node.data).flatMap(node => [...node.data.matchAll(/\\w+/g)].filter(word => {
            const range = new Range();
            range.setStart(node, word.index);
            range.setEnd(node, word.index + word[0].length);
            return range.getClientRects().length > 1;
        }).map(String))"""
    for key, text in ("3", "matmul_reduce_scatter"), ("5", name):
        page.keyboard.press(key)
        expect(page.locator("main")).to_contain_text(text)
        assert page.evaluate(broken_words) == []


@pytest.mark.parametrize(("words", "row"), [("host::swiglu", "swiglu"), ("aclgraph", "executor")])
def test_search_finds_kernels_and_the_values_of_settings(page, url, words, row):
    page.goto(url)
    page.get_by_role("searchbox").fill(words)
    page.keyboard.press("Enter")
    expect(page.locator("tr.selected td").first).to_have_text(row)


def test_the_counts_agree_and_the_costliest_miss_leads_as_an_estimate(page, tmp_path):
    many, dear = (
        Remark("many", "missed", "a", None, cost=3, cost_us=2),
        Remark("dear", "missed", "b", None, cost_us=90),
    )
    open_made_up(page, tmp_path, Report("A2", "m", [], [many] * 7 + [dear]), place="view=misses")
    expect(page.locator("#headline")).to_contain_text("8 missed")
    expect(page.locator("#tabs [aria-current]")).to_contain_text("Misses (8)")
    expect(page.locator("th").nth(2)).to_contain_text("Estimated")
    expect(page.locator("td:first-child")).to_have_text(["dear", "many"])
    expect(page.locator("td:nth-child(3)")).to_have_text(
        [re.compile(rf"{us} µs \(\d+ to \d+\)") for us in (90, 14)]
    )


def test_the_headline_has_the_dtype_and_the_compile_time(page, url):
    page.goto(url)
    expect(page.locator("#headline")).to_have_text(re.compile(r"float32 .* compiled in \d+\.\d s"))


def test_gains_count_against_stock_and_what_stays_inside_opaque_ops_is_listed(page, tmp_path):
    remarks = [Remark("rope", "fused", None, None), Remark("rms_norm", "fused", None, None, is_kept=True)]
    steps = [compare(8, 8, DecodeStep(100, 100, 2000, [1000, 3000]), DecodeStep(70, 70, 1500, [800, 2500]))]
    opaque = [Leftover("vllm::mla_forward", "aten.cat", "mla_v1.py:9", "no rule joins it", 3)]
    open_made_up(
        page, tmp_path, Report("A2", "m", [], remarks, steps=steps, opaque=opaque), place="view=costs"
    )
    expect(page.locator("#headline")).to_contain_text(
        "100 launches a step for stock, and 70 for us · 1 fused"
    )
    expect(page.locator("main")).to_contain_text("1.5 ms (0.8 to 2.5)")
    page.get_by_role("searchbox").fill("mla_forward")
    page.keyboard.press("Enter")
    expect(page.locator("tr.selected td")).to_have_text(
        ["vllm::mla_forward", "aten.cat", "3", "mla_v1.py:9", "no rule joins it"]
    )


def test_a_preview_shows_its_caveat_and_no_total_of_launches(page, tmp_path):
    open_made_up(page, tmp_path, Report("A2", "m", caveat="This is a preview"))
    expect(page.locator("header")).to_contain_text("This is a preview")
    expect(page.locator("header")).not_to_contain_text("launches")


def test_many_views_leave_room_for_the_graph(page, tmp_path):
    shots = (GraphSnapshot("trace", "aten", [Line("n", f"op_{i}", "", [], "f16[T]", 1)]) for i in range(60))
    pieces = [Piece(i, History([shot], {}, 0), (16, 16) if i else (1, 64)) for i, shot in enumerate(shots)]
    open_made_up(page, tmp_path, Report("A2", pieces=1, segments=59), pieces, "layer=59")
    expect(page.locator(".bar a").first).to_have_text("op_0, 1 to 64 tokens")
    expect(page.get_by_role("link", name="op_59, 16 tokens")).to_be_in_viewport()
    expect(page.locator("#legend")).to_be_in_viewport()


def test_a_piece_names_its_layers(page, tmp_path):
    lines = [Line(f"n{i}", "aten.mul", "", [], "f16[T]", 1, None, f"layers.{i}") for i in (0, 1)]
    history = History([GraphSnapshot("trace", "aten", lines)], {}, 0)
    open_made_up(page, tmp_path, Report("A2"), [Piece(i, history, None) for i in range(1, 8)])
    expect(page.locator(".bar [aria-current]")).to_have_text("mul x 7")
    expect(page.locator("main")).to_contain_text("6 more, from piece 2 to piece 7")


def two_timelines(name="Add"):
    def timeline(title, *names):
        bars = [
            Bar("Stream 1", x, kind_of(x), 10 * i, 9, "8,64", "model.py:7", True) for i, x in enumerate(names)
        ]
        return Timeline(title, False, bars, {"matmul": StepPart(64, 1500)}, 3)

    return [
        timeline("Stock", "Matmul", name, "RmsNorm", "Mm"),
        timeline("Ours", "Matmul", "AddRmsNorm", "Mm"),
    ]


@pytest.mark.parametrize("width", [1366, 390])
def test_the_page_opens_on_the_step_and_a_launch_says_what_became_of_it(page, tmp_path, width):
    page.set_viewport_size({"width": width, "height": 768})
    open_made_up(page, tmp_path, Report("A2", "m", timelines=two_timelines("<img src=x>")))
    expect(page.locator(".timeline h2")).to_have_text(
        ["Stock: 4 launches in 39 µs", "Ours: 3 launches in 29 µs"]
    )
    expect(page.locator(".launch.changed")).to_have_text(["<img src=x>", "RmsNorm", "AddRmsNorm"])
    expect(page.locator("tr", has_text="matmul")).to_contain_text("1.50")
    page.get_by_title("RmsNorm, 9 µs", exact=True).click()
    for text in "8,64", "model.py:7", "These run in its place:AddRmsNorm":
        expect(page.locator("aside")).to_contain_text(text)
    page.keyboard.press("s")
    expect(page.locator("aside")).to_contain_text("It takes the place of:<img src=x>RmsNorm")
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_a_miss_is_something_that_can_be_mended_and_reads_in_a_narrow_window(page, tmp_path):
    page.set_viewport_size({"width": 683, "height": 768})
    remarks = [
        Remark("open", "missed", "a long reason " * 20, "model.py:1", advice="Do this."),
        Remark("lost", "missed", "it was slower", "model.py:2", advice="Nothing: it is faster without."),
        Remark("taken_in", "missed", "no kernel", "model.py:3"),
        Remark("generate", "fused", None, "model.py:4", lines=["model.py:3", "model.py:4"]),
    ]
    open_made_up(page, tmp_path, Report("A2", "m", [], remarks), place="view=misses")
    expect(page.locator("#headline")).to_contain_text("1 missed")
    expect(page.get_by_text("Do this.")).to_be_in_viewport(ratio=1)
    expect(page.locator("[data-row='accepted.0']")).to_contain_text("it was slower")
    expect(page.locator("main")).not_to_contain_text("taken_in")


def test_a_fusion_is_one_key_away_and_the_theme_outlasts_a_reload(page, url):
    page.goto(url)
    entries = page.evaluate("history.length")
    for key, side in ("f", "after"), ("s", "before"):
        page.keyboard.press(key)
        expect(page.locator(f"svg[data-side={side}] .node.selected")).to_have_count(1)
        expect(page.locator(".region.selected")).to_have_count(2)
    assert page.evaluate("history.length") == entries
    page.keyboard.press("t")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 23, 28)")


def test_names_paths_and_source_stay_text(page, tmp_path):
    text = '</script><!-- $data "><img src=x onerror=alert(1)>'
    lines = [Line("x", "input", "", [], text, 0), Line(text, text, text, ["x"], text, 1, text)]
    pieces = [Piece(0, History([GraphSnapshot("trace", "aten", lines)], {text: [text, text]}, 0), None)]
    report = Report(text, text, [Setting(text, text, text, text)], [Remark(text, "missed", text, text)])
    open_made_up(page, tmp_path, report, pieces)
    page.locator(".node.missed").first.click()
    expect(page.locator("aside h2")).to_have_text(text)
    for key in "35":
        page.keyboard.press(key)
        expect(page.locator("main td").first).to_have_text(text)
    assert page.locator("h1").text_content() == text and not page.locator("img").count()
