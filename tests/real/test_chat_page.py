"""The page of examples/chat_service in headless Chromium, served by the command that the docs give."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.real.servers import Nginx
from tests.support.formats import CHAT
from tests.support.scripted import Call, says

ROOT = Path(__file__).parents[2]
FLAGS = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)

ORDER = says(CHAT, Call("c1", "place_order", {"product": "sencha", "quantity": 2}))
STALLED = CHAT.stream([CHAT.delta("Half")], end="hang")

expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium")
    assert program, "chromium is not on PATH: on Debian, apt-get install chromium"
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=FLAGS.split())


@pytest.fixture
def open_page(browser):
    problems = []
    with contextlib.ExitStack() as stack:

        def start(model=None, *, width=900, nginx=False, before=lambda page: None):
            variables = {"LLMCLIENT_PROVIDERS": "vllm:any", "VLLM_BASE_URL": model.url} if model else {}
            listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            command = [sys.executable, "-m", "uvicorn", "examples.chat_service.app:app"]
            process = subprocess.Popen(
                [*command, "--fd", str(listener.fileno())],
                cwd=ROOT,
                env={**os.environ, **variables},
                pass_fds=[listener.fileno()],
            )
            stack.enter_context(process)
            stack.callback(process.kill)
            url = f"http://127.0.0.1:{listener.getsockname()[1]}/"
            if nginx:
                site = (ROOT / "examples/chat_service/nginx.conf").read_text()
                site += "gzip on; gzip_types *;"  # This holds a stream back unless buffering is turned off.
                url = stack.enter_context(Nginx(site, url)).url + "/chat/"
            context = stack.enter_context(browser.new_context(viewport={"width": width, "height": 640}))
            page = context.new_page()
            page.on("pageerror", lambda error: problems.append(error))
            page.on("console", lambda message: problems.append(message.text))
            before(page)
            page.goto(url)
            return page

        yield start
    assert [problem for problem in problems if "Failed to load resource" not in str(problem)] == []


def click(page, name):
    page.get_by_role("button", name=name).click()


def say(page, text):
    page.get_by_label("Message").fill(text)
    click(page, "Send")


def expect_stock(page, left):
    say(page, "Is sencha still in stock?")
    expect(page.locator(".text").last).to_have_text(f"We have {left} in stock.")


def lose_reply(route):
    """The server does all that was asked, and the page hears nothing."""
    route.fetch()
    route.abort()


def lose_request(route):
    route.abort()


def wait_until_closed(server):
    deadline = time.monotonic() + 10  # Less than a heartbeat, so no failed write is what tells the server.
    while server.open_connections:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_with_no_keys_it_shows_a_tool_a_fallback_and_an_approval(open_page):
    page = open_page()
    reply = page.locator(".assistant").last
    click(page, "Do you have sencha in stock?")
    expect(reply.locator("p")).to_have_text(
        ["One moment, I will look.", "Check stock", "We have 12 in stock."]
    )
    expect(reply.locator(".tool")).to_have_class("tool completed")

    click(page, "How long does delivery take?")
    expect(reply).to_contain_text("two working days.")
    expect(reply.locator(".notice")).to_be_visible()
    expect(reply).not_to_contain_text("Parcels")

    click(page, "Order 2 sencha")
    expect(reply.locator(".approval dd")).to_have_text(["sencha", "2"])
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.screenshot(path=ROOT / ".cache" / "chat_service.png")
    click(page, "Approve")
    expect(reply).to_contain_text("leaves 10 in stock.")

    page.get_by_label("Shop").select_option(label="Northside Cycles")
    expect(page.locator(".assistant")).to_have_count(0)
    click(page, "Order 2 helmets")
    click(page, "Deny")
    expect(reply).to_contain_text("I have not ordered anything.")


@pytest.mark.parametrize("nginx", [False, True], ids=["direct", "behind nginx"])
def test_text_shows_as_it_comes_and_closing_the_tab_closes_the_connection(open_page, serve, nginx):
    more, markup = threading.Event(), '<img src=x onerror="alert(1)"> 🌊\n\ndata: {}\n\n'
    server = serve(CHAT.stream([CHAT.delta("One "), more, CHAT.delta(markup)], end="hang"))
    page = open_page(server, nginx=nginx)
    say(page, "<b>Hi</b>")
    expect(page.locator(".text")).to_have_text("One")
    more.set()
    expect(page.locator(".text")).to_contain_text("data:")
    assert page.locator(".text").text_content() == f"One {markup}"
    expect(page.locator("#log img, #log b")).to_have_count(0)

    assert server.open_connections == 1
    page.close()
    wait_until_closed(server)


def test_an_error_is_shown_without_the_providers_words(open_page, serve):
    server = serve(CHAT.failure(401, "secret"), CHAT.answer("Back."))
    page = open_page(server)
    say(page, "Hi")
    expect(page.get_by_role("status")).to_have_text("The assistant is not available right now.Try again")
    click(page, "Try again")
    expect(page.locator("#log p")).to_have_text(["Hi", "Back."])
    expect(page.get_by_role("status")).to_be_empty()


def test_the_page_learns_of_an_order_whose_reply_was_lost(open_page):
    page = open_page()
    page.route("**/decisions", lose_reply)
    say(page, "Order 2 sencha")
    click(page, "Approve")
    expect(page.locator(".verdict")).to_have_text("Order placed")
    expect_stock(page, 10)


@pytest.mark.parametrize("lose", [lose_request, lose_reply])
def test_approve_can_be_pressed_again_after_an_outage_and_orders_once(open_page, lose):
    page = open_page()
    say(page, "Order 2 sencha")
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    page.route("**/api/**", lose_request)
    page.route("**/decisions", lose)
    click(page, "Approve")
    expect(page.get_by_role("status")).to_contain_text("Press it again")
    expect(page.locator(".verdict")).to_have_count(0)
    page.unroute_all()
    click(page, "Order 2 sencha")
    expect(page.get_by_role("status")).to_have_text("Please approve or deny the order first.")
    click(page, "Approve")
    expect(page.locator(".verdict")).to_have_text("Order placed")
    expect_stock(page, 10)


def test_a_reload_keeps_the_shop_the_conversation_and_a_waiting_order(open_page):
    page = open_page()
    page.get_by_label("Shop").select_option(label="Northside Cycles")
    click(page, "Do you have helmets in stock?")
    click(page, "Order 2 helmets")
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    shown = page.locator("#log").inner_html()
    page.reload()
    expect(page.get_by_role("button", name="Approve")).to_be_enabled()
    expect(page.get_by_label("Shop")).to_have_value("cycles")
    assert page.locator("#log").inner_html() == shown
    click(page, "Approve")
    expect(page.locator(".text").last).to_contain_text("leaves 5 in stock.")

    page.get_by_label("Shop").select_option(label="Harbour Tea")
    expect(page.locator("#log")).to_be_empty()
    page.get_by_label("Shop").select_option(label="Northside Cycles")
    expect(page.locator(".verdict")).to_have_text("Order placed")
    click(page, "New chat")
    expect(page.locator("#log")).to_be_empty()


def test_a_conversation_that_the_server_has_forgotten_makes_way_for_a_new_one(open_page):
    page = open_page()
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    page.evaluate("sessionStorage.setItem('conversation:tea', 'api/shops/tea/conversations/gone')")
    say(page, "Hello")
    expect(page.get_by_role("status")).to_contain_text("has ended")
    expect(page.get_by_label("Message")).to_have_value("Hello")
    click(page, "Send")
    expect(page.locator(".text")).to_contain_text("scripted")


def test_an_order_shows_as_placed_when_the_answer_after_it_fails(open_page, serve):
    page = open_page(serve(ORDER, CHAT.failure(401), CHAT.answer("It is on its way.")))
    say(page, "Two, please")
    click(page, "Approve")
    for _ in range(2):
        expect(page.get_by_role("status")).to_contain_text("Your order is placed.")
        expect(page.locator(".verdict")).to_have_text("Order placed")
        page.reload()
    click(page, "Try again")
    expect(page.locator("#log p")).to_have_text(["Two, please", "Order placed", "It is on its way."])


def test_a_typed_yes_or_no_decides_and_other_words_do_not(open_page):
    page = open_page()
    say(page, "Order 2 sencha")
    say(page, "Yes, but make it 3")
    expect(page.get_by_role("status")).to_have_text("Please approve or deny the order first.")
    expect(page.get_by_label("Message")).to_have_value("Yes, but make it 3")
    for text in ("No thanks", "Order 3 sencha", "Yes", "Order 99 sencha", "yes please!"):
        say(page, text)
    expect(page.locator(".verdict")).to_have_text(["Not ordered", "Order placed", "Not ordered"])
    expect_stock(page, 9)


@pytest.mark.parametrize("nginx", [False, True], ids=["direct", "behind nginx"])
def test_a_stalled_answer_can_be_stopped(open_page, serve, nginx):
    server = serve(ORDER, STALLED, CHAT.answer("Whole."))
    page = open_page(server, nginx=nginx)
    say(page, "Two, please")
    click(page, "Approve")
    expect(page.locator("#log p")).to_have_text(["Two, please", "Order placed", "Half"])
    click(page, "Stop")
    expect(page.get_by_role("status")).to_contain_text("Your order is placed. Stopped.")
    expect(page.locator(".unfinished")).to_have_text("Half…")
    wait_until_closed(server)
    click(page, "Try again")
    expect(page.locator(".assistant").last).to_have_text("Whole.")
    expect(page.locator("#log")).not_to_contain_text("Half")


def test_a_message_that_did_not_arrive_goes_back_to_the_box(open_page):
    page = open_page()
    box = page.get_by_label("Message")
    expect(page.get_by_role("button", name="Send")).to_be_enabled()
    for lost, lose in [
        ("**/api/**", lose_request),
        ("**/messages", lose_request),
        ("**/api/**", lambda route: route.fulfill(status=502, body="<h1>Bad Gateway</h1>")),
    ]:
        page.route(lost, lose)
        say(page, "Hello")
        expect(box).to_have_value("Hello")
        expect(page.get_by_role("status")).to_have_text("The connection was lost.")
        expect(page.locator("#log")).to_be_empty()
        page.unroute_all()
    page.route("**/messages", lose_reply)
    click(page, "Send")
    expect(page.locator(".text")).to_contain_text("scripted")
    expect(box).to_be_empty()
    expect(page.get_by_role("status")).to_be_empty()


def test_a_failed_first_load_says_so_and_can_be_tried_again(open_page):
    page = open_page(before=lambda page: page.route("**/chat.js", lose_request))
    expect(page.get_by_role("status")).to_contain_text("reload the page")
    page.unroute_all()
    page.route("**/api/shops", lose_request)
    page.reload()
    expect(page.get_by_role("status")).to_contain_text("The shop cannot be reached.")
    page.unroute_all()
    click(page, "Try again")
    expect_stock(page, 12)


def test_nothing_overflows_on_a_narrow_screen(open_page, serve):
    long = Call("c1", "place_order", {"product": "sencha" * 30, "quantity": 2})
    page = open_page(serve(says(CHAT, "w" * 200, long), STALLED), width=320)

    def overflowing():
        # The row of suggestions and the text box scroll sideways by design.
        return page.locator("html, body *:not(nav, nav *, option, input)").evaluate_all("""all => all
            .filter((e) => e.scrollWidth > e.clientWidth + 1 || e.getBoundingClientRect().right > 320)
            .map((e) => e.outerHTML.slice(0, 60))""")

    say(page, "x" * 200)
    expect(page.get_by_role("button", name="Approve")).to_be_in_viewport(ratio=1)
    assert overflowing() == []
    click(page, "Approve")
    expect(page.get_by_role("button", name="Stop")).to_be_in_viewport(ratio=1)
    assert overflowing() == []
    click(page, "Stop")
    expect(page.get_by_role("button", name="Try again")).to_be_in_viewport(ratio=1)
    assert overflowing() == []
