"""The page, in a real Chromium."""

import shlex
import shutil
import time
from contextlib import ExitStack
from pathlib import Path

import helpers
import pytest
from playwright.sync_api import expect
from processes import free_port
from server import servers
from server.servers import RATE, RED, label_row

import video_opd

pytestmark = pytest.mark.slow

STUDENT = Path(video_opd.__file__).parent / "demo" / "models" / "student"

PATIENCE_SECONDS = 120  # for a busy machine
expect.set_options(timeout=1000 * PATIENCE_SECONDS)

# This reads the bars along the top of the picture that the browser is showing.
FRAME_NUMBER_SCRIPT = """(video) => {
  if (video.seeking || video.readyState < 2) return null;
  const canvas = new OffscreenCanvas(96, 96).getContext("2d");
  canvas.drawImage(video, 0, 0, 96, 96);
  let number = 0;
  for (let bit = 0; bit < 12; bit++) {
    if (canvas.getImageData(8 * bit + 4, 3, 1, 1).data[0] > 127) number += 1 << bit;
  }
  return number;
}"""

# This presses Play, and pauses at the first jump. It gives up after a minute.
PLAY_UNTIL_JUMP_SCRIPT = """(video) => new Promise((resolve, reject) => {
  const button = document.getElementById("play");
  video.addEventListener("seeking", () => {
    resolve({ from: video.played.end(video.played.length - 1), to: video.currentTime });
    button.click();
  }, { once: true });
  setTimeout(reject, 60000);
  button.click();
})"""


@pytest.fixture(scope="module")
def shared_tab(browser):
    """Return one tab for all the tests, since opening one takes longer than most of them.

    It asks for no motion, so that a video plays, and costs time, only where a test starts it.
    """
    with browser.new_context(reduced_motion="reduce", has_touch=True) as context:
        yield context.new_page()


@pytest.fixture
def page(shared_tab):
    """Return the tab. Afterwards, no script may have failed or been blocked in it."""
    faults = []

    def note_error(error):
        faults.append(error)

    def note_blocked(message):
        if "Content Security Policy" in message.text or "Trusted" in message.text:
            faults.append(message.text)

    shared_tab.set_viewport_size({"width": 960, "height": 600})
    shared_tab.on("pageerror", note_error)
    shared_tab.on("console", note_blocked)
    yield shared_tab

    shared_tab.remove_listener("pageerror", note_error)
    shared_tab.remove_listener("console", note_blocked)
    assert faults == []


@pytest.fixture
def visit(app_for, page):
    """Return a function that starts a server in this process, and opens its page."""
    with ExitStack() as running:

        def visit(labels=None, index=None, token=None):
            link = running.enter_context(servers.in_thread(app_for(labels, index, token)))
            page.goto(f"{link}/?token={token}" if token else link)

        yield visit


def frames_shown(page):
    """Yield the number of the frame on screen, again and again, until the patience runs out."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        number = page.locator("#video").evaluate(FRAME_NUMBER_SCRIPT)
        if number is not None:
            yield number
        time.sleep(0.05)


def expect_frame(page, number):
    assert number in frames_shown(page)


def press(page, keys):
    for key in keys.split():
        page.keyboard.press(key)


def search(page, query):
    page.get_by_role("searchbox").fill(query)
    page.get_by_role("searchbox").press("Enter")


def expect_counts(page, accepted, rejected):
    expect(page.locator("#counts")).to_contain_text(f"{accepted} accepted · {rejected} rejected")


def span_shown(page):
    return tuple(float(page.locator(edge).input_value()) for edge in ("#start", "#end"))


def centre_of(page, selector):
    page.locator(selector).scroll_into_view_if_needed()
    box = page.locator(selector).bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def drag(page, selector, pixels):
    x, y = centre_of(page, selector)
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x + pixels, y, steps=2)
    page.mouse.up()


def accept_in_another_tab(page, link):
    with page.context.new_page() as other_tab:
        other_tab.goto(link)
        other_tab.get_by_role("button", name="Accept").click()
        expect(other_tab.locator("#message")).to_contain_text("Accepted")


def test_search_play_correct_kill_restart_and_train(page, recording, encoder, cli, tmp_path):
    index = tmp_path / "index"
    video_opd.index(recording, index=index, encoder=str(encoder))
    blue_row = label_row(recording, 10, 12, 0.7, "the blue square")
    labels = helpers.write_rows(tmp_path / "labels.jsonl", [blue_row])
    original_bytes = labels.read_bytes()

    port = free_port()
    with servers.in_fork(port, "--index", index, "--labels", labels) as link:
        page.goto(link)
        search(page, RED)
        expect(page.locator("#title")).to_have_text(RED)
        expect(page.locator(".card img").first).to_have_class("loaded")

        # The best hit is a red square, and it plays.
        start, end = span_shown(page)
        assert 4 < (start + end) / 2 < 8 or 14 < (start + end) / 2 < 17
        press(page, "Space")
        assert any(start + 0.3 < number / RATE < end for number in frames_shown(page))

        # By keyboard, its start goes 1.1 s earlier, and the picture is the one of that time.
        press(page, "Shift+Q q")
        expect_frame(page, round((start - 1.1) * RATE))
        press(page, "a")
        expect_counts(page, 1, 0)
        corrected = (round(start - 1.1, 3), end)

        # By mouse, the second hit's end is dragged outwards.
        expect(page.locator(".card").nth(1)).to_have_attribute("aria-selected", "true")
        _, proposed_end = span_shown(page)
        drag(page, "#end-handle", pixels=60)
        dragged = span_shown(page)
        assert dragged[1] > proposed_end + 0.5
        page.get_by_role("button", name="Accept").click()
        expect_counts(page, 2, 0)

        # A second tab decides the label first, so the first tab's decision on it is refused.
        page.get_by_role("button", name="To review").click()
        expect(page.locator("#title")).to_have_text("the blue square")
        accept_in_another_tab(page, link)
        press(page, "r")
        expect(page.locator("#message")).to_contain_text("Another tab")
        expect(page.locator("#state")).to_have_text("Accepted")

    # The server has been killed with SIGKILL.
    expect(page.locator("#offline")).to_contain_text("video-opd serve")
    press(page, "r")
    expect(page.locator("#message")).to_contain_text("Try again when the server is back")

    with servers.in_process("--labels", labels, "--port", port):
        expect(page.locator("#offline")).to_be_hidden()
        expect_counts(page, 3, 0)
        press(page, "r")
        expect_counts(page, 2, 1)
        command = shlex.split(page.locator("#train-command").inner_text())
        saved_file = page.locator("#saved-file").inner_text()

    samples = video_opd.load_samples(saved_file)
    saved_spans = [span for sample in samples for span in sample.label_in_video or ()]
    assert sorted(saved_spans) == sorted([corrected, dragged])
    assert labels.read_bytes() == original_bytes

    # Of a flag that stands twice, the last counts.
    done = cli(*command[1:], *helpers.flags(student=STUDENT, out=tmp_path / "run", steps=1))
    assert done.code == 0, done.err
    assert helpers.metrics(tmp_path / "run", "grad_norm")[0] > 0


def test_a_span_loops_across_segments_and_at_the_videos_end(page, visit, recording, tmp_path):
    spans = [(5.5, 6.5), (19.2, 20)]
    rows = [label_row(recording, *span, 0.5, f"from {span[0]}") for span in spans]
    rows.append(label_row(recording, 25, 30, 0.6, "after the end"))
    visit(helpers.write_rows(tmp_path / "loops.jsonl", rows))

    for start, end in spans:
        expect_frame(page, round(start * RATE))
        jump = page.locator("#video").evaluate(PLAY_UNTIL_JUMP_SCRIPT)
        assert end - 0.05 <= jump["from"] < end + 5  # a busy machine overshoots
        assert jump["to"] == pytest.approx(start, abs=0.01)
        press(page, "j")

    # A span after the video's end comes inside as soon as an edge is moved.
    press(page, "p")
    expect(page.locator("#source")).to_contain_text("0:18.0 – 0:20.0")


def test_a_whole_review_needs_no_mouse(page, visit, labels):
    visit(labels)
    expect_frame(page, 140)

    # A span is added far from the label, under a query of its own.
    press(page, "Shift+ArrowLeft Shift+ArrowLeft ArrowRight n")
    expect_frame(page, 10)
    page.get_by_label("What happens in the new span").focus()
    page.keyboard.type(" again")
    press(page, "Enter ArrowRight ArrowRight ArrowRight e a")
    expect(page.locator("[aria-selected=true]")).to_contain_text("square again")
    expect(page.locator("#message")).to_have_text("Added 0:01.0 – 0:04.0.")

    press(page, "u")
    expect(page.locator(".card")).to_have_count(3)
    expect(page.locator("#message")).to_contain_text("square again” in gate.ts")

    # A rejection would be of the saved span, which reaches further than the one on screen.
    press(page, "Shift+W r")
    expect(page.locator("#message")).to_contain_text("Nothing was rejected")
    press(page, "Escape")

    press(page, "r r u a a")
    expect(page.locator("#empty")).to_contain_text("Nothing is left to review")
    expect_counts(page, 2, 1)


def test_in_a_narrow_window_an_edge_is_dragged_by_touch(page, visit, labels):
    page.set_viewport_size({"width": 360, "height": 700})
    visit(labels, token="a-token-for-this-test")
    expect_frame(page, 140)

    x, y = centre_of(page, "#start-handle")
    browser = page.context.new_cdp_session(page)
    for kind, xs in [("touchStart", [x]), ("touchMove", [x - 60]), ("touchEnd", [])]:
        points = [{"x": touched_x, "y": y} for touched_x in xs]
        browser.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": points})

    expect(page.locator("#state")).to_contain_text("Not saved")
    assert 11 < span_shown(page)[0] < 13
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert "token" not in page.url


def test_a_long_file_is_paged_and_no_item_is_passed_over(page, visit, recording, tmp_path):
    rows = [label_row(recording, 1, 2, number / 100, f"query {number}") for number in range(53)]
    visit(helpers.write_rows(tmp_path / "long.jsonl", rows))
    expect(page.locator(".card")).to_have_count(50)

    press(page, "a r")
    page.get_by_role("button", name="More").click()
    expect(page.locator(".card .query")).to_have_text(["query 50", "query 51", "query 52"])

    # Someone else decides an item, which leaves nothing for the second page.
    page.get_by_role("button", name="Back", exact=True).click()
    expect(page.locator(".card")).to_have_count(50)
    last_item = page.request.get(f"{page.url}api/items?offset=52").json()["items"][0]
    page.request.post(f"{page.url}api/reject", data={"item": last_item["id"], "version": 0})
    page.get_by_role("button", name="More").click()
    expect(page.locator("#page-label")).to_have_text("1 to 50 of 50")


def test_loading_changes_and_no_results_each_say_what_to_do(page, visit, index):
    index.may_load.clear()
    index.message = "Run video-opd index."
    visit(index=index)
    expect(page.locator("#loading")).to_be_visible()
    expect(page.locator("#changes")).to_have_text(index.message)

    search(page, "<b>a dog</b>")
    expect(page.locator("#empty-title")).to_have_text("Searching for “<b>a dog</b>”…")
    index.may_load.set()
    expect(page.locator("#empty-advice")).to_contain_text("Try other words")

    # There is nothing to train on until a span is accepted.
    search(page, RED)
    expect(page.locator("#title")).to_have_text(RED)
    press(page, "r")
    expect_counts(page, 0, 1)
    expect(page.locator("#next-step")).to_be_hidden()
    press(page, "a")
    expect(page.locator("#next-step")).to_be_visible()


def test_the_page_follows_when_another_review_takes_over_its_port(page, app_for, labels, index):
    port = free_port()
    with servers.in_thread(app_for(index=index), port) as link:
        page.goto(link)
        expect(page.locator("#empty-title")).to_have_text("Search your videos")

    with servers.in_thread(app_for(labels, out="other.jsonl"), port):
        expect(page.locator(".card")).to_have_count(3)


def test_an_unreadable_video_is_named_as_text_and_can_be_tried_again(
    page, visit, recording, tmp_path
):
    markup = "<img src=x onerror=alert(1)>"
    video = tmp_path / f"{markup}.ts"
    video.write_text("not yet copied")
    rows = [label_row(video, 4, 8, 0.5, markup), label_row("absent.ts", 1, 2, 0.9)]
    visit(helpers.write_rows(tmp_path / "a.jsonl", rows))

    expect(page.get_by_role("alert")).to_contain_text(f"{markup}.ts is not a video")
    expect(page.locator("#title")).to_have_text(markup)

    shutil.copy(recording, video)
    page.get_by_role("button", name="Try again").click()
    expect_frame(page, 40)

    # A video that was not found does not inherit the time of the one before it.
    press(page, "j")
    expect(page.get_by_role("alert")).to_contain_text("--videos")
    expect(page.locator("#clock")).to_contain_text("0:00.0")
