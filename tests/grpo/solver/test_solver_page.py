"""The page in headless Chromium, with a real model. SCREENSHOTS=DIRECTORY saves a screenshot after each test."""

import os
import shutil
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright

import grpo
from tests.helpers.models import write_jsonl
from tests.helpers.solver import (
    build_injection_texts,
    load_test_solvers,
    start_solver_server,
    stub_generation,
    wait_until,
)
from tests.helpers.vision import make_image

pytestmark = pytest.mark.browser
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OFFLINE_FLAGS = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
LONG_OUTPUT_PROMPT = "Write a long story about a mathematician."


@pytest.fixture(scope="module")
def solvers(tmp_path_factory):
    directory = tmp_path_factory.mktemp("page")
    rows = write_jsonl(directory / "rows.jsonl", [{"problem": "What is 1 + 1?", "answer": "2"}])
    recipe = {"model": {"name": MODEL, "dtype": "float32"}, "algorithm": "sft", "data": {"train": rows}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("grpo.report.run_page.write_report", lambda directory: None)
        grpo.train(recipe, train={"steps": 1, "prompts": 1}, output_dir=directory / "run")
    return load_test_solvers(directory / "run", **{"eval.temperature": 0})


@pytest.fixture(scope="module")
def address(solvers):
    with start_solver_server(solvers) as address:
        yield address


@pytest.fixture(scope="module")
def browser():
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
    assert chromium, "Install Chromium, or set CHROMIUM to its path."
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE_FLAGS)


@pytest.fixture
def page(browser, address, request):
    """The page must log no error, such as a blocked script, style or image, and must fetch from no other origin."""
    page, errors = browser.new_page(), []
    page.on("pageerror", errors.append)
    page.on("console", lambda line: line.type == "error" and "status of 400" not in line.text and errors.append(line))
    page.on("request", lambda fetch: fetch.url.startswith(address) or errors.append(fetch.url))
    page.goto(address)
    yield page
    if (directory := os.environ.get("SCREENSHOTS")) and not page.is_closed():
        page.screenshot(path=Path(directory) / f"{request.node.name}.png", full_page=True)
    page.close()
    assert errors == []


def get_request_count(address):
    return httpx.get(f"{address}/api/status", trust_env=False).json()["queue"]["taken"]


def test_streaming_formula_rendering_tab_switching_and_stop(page, address):
    trained, start = page.locator("article").all()
    page.get_by_role("tab", name="run", exact=True).click()
    page.get_by_label("Problem", exact=False).first.press_sequentially(r"Solve $x^2 - 5x + 6 = 0$ step by step.")
    page.get_by_role("button", name="Solve").click()
    expect(page.locator("#asked math msup")).to_be_visible()
    expect(trained.locator(".solution math").first).to_be_visible()
    expect(trained.get_by_role("status")).to_have_text("Writing…")
    expect(start).to_be_hidden()

    page.get_by_role("tab", name="run (start)").click()
    expect(trained).to_be_hidden()
    expect(start.locator(".solution p").first).to_be_visible()
    assert get_request_count(address) == 2
    page.get_by_role("button", name="Stop").click()
    wait_until(lambda: get_request_count(address) == 0)
    page.get_by_role("tab", name="Side by side").click()
    for reply in (trained, start):
        expect(reply.get_by_role("status")).to_have_text("Stopped.")
        expect(reply.locator(".solution p").first).to_be_visible()
    assert trained.bounding_box()["y"] == start.bounding_box()["y"]


def test_closing_the_page_aborts_its_requests(page, address):
    page.locator("#problem").fill(LONG_OUTPUT_PROMPT)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status")).to_have_text(["Writing…"] * 2)
    assert get_request_count(address) == 2
    page.close()
    wait_until(lambda: get_request_count(address) == 0)


def test_keyboard_navigation_in_a_narrow_viewport(page, address, solvers, monkeypatch):
    wide = " + ".join(rf"\frac{{{n}}}{{x}}" for n in range(40))
    may_finish = stub_generation(
        monkeypatch, solvers["run"], rf"<think>Perhaps $84$.</think>Add: $${wide}$$ So \boxed{{85}}."
    )
    stub_generation(monkeypatch, solvers["run (start)"], "It is " + "9" * 200)
    page.set_viewport_size({"width": 320, "height": 640})
    trained, start = page.locator("article").all()
    expect(page.locator("#problem")).to_be_focused()
    for key in ("Tab", "Enter", "Control+Enter"):  # the first example
        page.keyboard.press(key)
    expect(page.get_by_role("status")).to_have_text(["Writing…"] * 2)
    may_finish.set()
    expect(trained.locator(".verdict")).to_have_text("correct")
    expect(trained.locator(".answer math")).to_have_text("85")
    expect(trained.locator(".rewards td")).to_have_text(["accuracy", "1", "1"])
    page.keyboard.press("Escape")
    expect(start.get_by_role("status")).to_have_text("Stopped.")
    assert page.evaluate("document.documentElement.scrollWidth") == 320

    for key in ["Tab"] * 10 + ["ArrowRight"]:
        page.keyboard.press(key)
    expect(page.get_by_role("tab", selected=True)).to_have_text("run")
    expect(trained.get_by_text("Perhaps").first).to_be_hidden()
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    expect(trained.get_by_text("Perhaps").first).to_be_visible()


def test_image_is_previewed_sent_and_removed(browser, tiny):
    with (
        start_solver_server(load_test_solvers(tiny("idefics3"), **{"eval.max_tokens": 4})) as address,
        browser.new_page() as page,
    ):
        page.goto(address)
        page.locator("#problem").fill("what is it?")
        page.locator("#image").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": make_image("red")})
        expect(page.locator("#picture")).to_have_js_property("naturalWidth", 20)
        page.get_by_role("button", name="Solve").click()
        expect(page.locator(".prompt")).to_contain_text("<image>what is it?")
        page.get_by_role("button", name="Remove the image").click()
        page.get_by_role("button", name="Solve").click()
        expect(page.locator(".prompt")).to_contain_text("u:what is it?")
        expect(page.locator("#picture")).to_be_hidden()


def test_validation_error_is_shown(page):
    page.locator("#problem").fill("1" * 8001)
    page.keyboard.press("Control+Enter")
    expect(page.get_by_role("status").first).to_contain_text("at most 8000 characters")
    expect(page.get_by_role("button", name="Stop")).to_be_disabled()


def test_injected_markup_in_problems_and_responses_is_escaped(page, solvers, monkeypatch):
    fetched = []

    class ImageHandler(BaseHTTPRequestHandler):
        def do_GET(self):
            fetched.append(self.path)
            self.send_error(404)

    def assert_inert():
        for selector in ("#asked", ".thinking .prose", ".solution"):
            assert page.locator(selector).first.text_content().count("canary") >= len(texts)
        active_content = "script, img, svg, a, [href], [src], [style], [onclick], [onerror], [onload]"
        assert page.locator(f":is(#asked, #replies) :is({active_content})").count() == 0
        assert page.evaluate("window.canary") is None

    with HTTPServer(("127.0.0.1", 0), ImageHandler) as images:
        threading.Thread(target=images.serve_forever, daemon=True).start()
        texts = build_injection_texts(f"http://127.0.0.1:{images.server_port}")
        text = "\n\n".join(texts)
        may_finish = stub_generation(monkeypatch, solvers["run"], f"<think>{text}</think>{text}")
        page.get_by_role("tab", name="run", exact=True).click()
        page.locator("#problem").fill(text)
        page.keyboard.press("Control+Enter")
        expect(page.get_by_role("status")).to_have_text("Writing…")
        assert_inert()
        may_finish.set()
        expect(page.locator(".final").first).to_be_visible()
        assert_inert()
        images.shutdown()
    assert fetched == []
