"""Images through every API, with the official clients, and from servers on loopback."""

import base64
import gzip
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from unittest.mock import patch

import anthropic
import ollama
import openai
import pytest
from playwright.sync_api import expect

from forebay.api.chats import ATTACHMENT_NOTE
from forebay.config.options import Options
from forebay.runtime.errors import StartupError
from forebay.serving.image_loader import TEXT_ONLY_NOTE, _Downloads
from forebay.serving.prompts import PromptBuilder
from tests.support.browser import chromium, visiting
from tests.support.in_process import InProcessServer
from tests.support.server import PATIENCE, refusal, until
from tests.support.vision import file_of, noise, save_fake_vision

FIRST, SECOND = (file_of(noise(60, 40, seed)) for seed in (1, 2))
QUESTION = "What is it?"
TEXT = {"type": "text", "text": QUESTION}


def encoded(data):
    return base64.b64encode(data).decode()


def data_url(data):
    return f"data:image/png;base64,{encoded(data)}"


def user(*content):
    return [{"role": "user", "content": list(content)}]


def url_part(url, **fields):
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def input_image(data):
    return {"type": "input_image", "image_url": data_url(data), "detail": "auto"}


def block(data):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(data)}}


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        path, _, query = self.path.partition("?")
        if path == "/slow":
            self.server.released.wait(PATIENCE)
        status, headers = {
            "/redirect": (302, {"location": query, "set-cookie": "a=b"}),
            "/loop": (302, {"location": "/loop"}),
            "/missing": (404, {}),
            "/gzip": (200, {"content-encoding": "gzip"}),
            "/cut": (200, {"content-length": "99999"}),
        }.get(path, (200, {}))
        with suppress(ConnectionError):
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(gzip.compress(FIRST) if path == "/gzip" else FIRST)
            while path == "/endless":
                self.wfile.write(bytes(1 << 20))

    def log_message(self, *_):
        pass


@contextmanager
def file_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Files) as server:
        server.requests = []
        server.released = threading.Event()
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture(scope="module")
def listed():
    with file_server() as server:
        yield server


@pytest.fixture(scope="module")
def unlisted():
    with file_server() as server:
        yield server
    assert not server.requests


@pytest.fixture(scope="module")
def vision(tmp_path_factory, listed):
    folder = save_fake_vision(tmp_path_factory.mktemp("vision"))
    with InProcessServer(folder, name="vision", allowed_media_domains=(listed.host,)) as server:
        yield server
        server.wait_until_idle()


@pytest.fixture
def seen():
    """Each chat that became a prompt, as a list of roles, texts and files."""
    chats = []
    from_chat = PromptBuilder.from_chat

    async def recording(self, chat, templates):
        prompt = await from_chat(self, chat, templates)
        chats.append([])
        for message in chat.messages:
            content = message.get("content") or []
            parts = [{"text": content}] if isinstance(content, str) else content
            chats[-1] += [message["role"], *(part["text"] if "text" in part else part["image"].data for part in parts)]
        return prompt

    with patch.object(PromptBuilder, "from_chat", recording):
        yield chats


def claude(server):
    http = anthropic.DefaultHttpxClient(trust_env=False)
    return anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0, timeout=PATIENCE, http_client=http)


def llama(server):
    return ollama.Client(server.url, timeout=PATIENCE, trust_env=False)


def refused(server, url):
    body = {"messages": user(TEXT, url_part(url)), "max_tokens": 1}
    error = refusal(server.http.post("/v1/chat/completions", json=body))
    assert error["param"] == "messages[0].content[1]"
    return error["message"]


def test_every_api_gives_the_same_prompt(vision, seen):
    messages = user(url_part(data_url(FIRST)), url_part(data_url(SECOND)), TEXT)
    items = user(input_image(FIRST), input_image(SECOND), {"type": "input_text", "text": QUESTION})
    blocks = {"model": "vision", "messages": user(block(FIRST), block(SECOND), TEXT)}
    brief = {"model": "vision", "options": {"num_predict": 1}}
    with claude(vision) as first, llama(vision) as second:
        usage = first.messages.create(**blocks, max_tokens=1).usage
        turn = {"role": "user", "content": QUESTION, "images": [FIRST, SECOND]}
        counts = {
            vision.chat(messages).usage.prompt_tokens,
            vision.post("/tokenize", messages=messages)["count"],
            vision.client.responses.create(model="vision", input=items, max_output_tokens=1).usage.input_tokens,
            usage.input_tokens + usage.cache_read_input_tokens + usage.cache_creation_input_tokens,
            first.messages.count_tokens(**blocks).input_tokens,
            second.chat(messages=[turn], **brief).prompt_eval_count,
            second.generate(prompt=QUESTION, images=[FIRST, SECOND], **brief).prompt_eval_count,
        }
        assert "vision" in second.show("vision").capabilities
    assert len(counts) == 1 and seen[:7] == [["user", FIRST, SECOND, QUESTION]] * 7


def test_low_detail_takes_fewer_tokens(vision):
    low, high = (vision.chat(user(url_part(data_url(FIRST), detail=each))).usage for each in ("low", "high"))
    assert low.prompt_tokens < high.prompt_tokens


def send_screenshots(server):
    """Send a tool's image through each API."""
    name = server.name
    server.chat([{"role": "tool", "tool_call_id": "a", "content": [url_part(data_url(FIRST)), TEXT]}])
    output = {"type": "function_call_output", "call_id": "a", "output": [input_image(FIRST), TEXT]}
    server.client.responses.create(model=name, input=[output], max_output_tokens=1)
    with claude(server) as first, llama(server) as second:
        result = {"type": "tool_result", "tool_use_id": "a", "content": [block(FIRST), TEXT]}
        first.messages.create(model=name, messages=user(result), max_tokens=1)
        second.chat(name, [{"role": "tool", "content": QUESTION, "images": [FIRST]}], options={"num_predict": 1})


def test_a_tools_image_reaches_a_vision_model(vision, seen):
    send_screenshots(vision)
    assert seen == [["tool", FIRST, QUESTION]] * 4


def test_a_text_only_model_gets_a_note_for_a_tools_image_and_refuses_any_other(server, seen):
    send_screenshots(server)
    assert seen == [["tool", f"{TEXT_ONLY_NOTE}\n{QUESTION}"]] * 4
    assert "takes no images" in refused(server, data_url(FIRST))
    with llama(server) as client:
        assert "vision" not in client.show(server.name).capabilities


def test_anthropics_blocks_keep_their_order_around_images(vision, seen):
    stored = {"type": "image", "source": {"type": "file", "file_id": "a"}}
    result = {"type": "tool_result", "tool_use_id": "a", "is_error": True, "content": [block(FIRST), stored]}
    document = {"type": "document", "title": "T", "source": {"type": "content", "content": [block(SECOND)]}}
    vision.post("/v1/messages/count_tokens", messages=user(result, TEXT, document, TEXT))
    assert seen == [["tool", "Error: ", FIRST, ATTACHMENT_NOTE, "user", f"{QUESTION}\n\nT", SECOND, QUESTION]]
    assert "stores no files" in vision.http.post("/v1/messages/count_tokens", json={"messages": user(stored)}).text


def test_a_stored_response_keeps_its_image(vision, seen):
    brief = {"model": "vision", "max_output_tokens": 1}
    first = vision.client.responses.create(input=user(input_image(FIRST)), **brief)
    vision.client.responses.create(input=user(input_image(SECOND)), previous_response_id=first.id, **brief)
    assert seen[1] == ["user", FIRST, "assistant", first.output_text, "user", SECOND]
    with pytest.raises(openai.BadRequestError, match=r"input\[1\].content\[0\]: .*unknown format"):
        vision.client.responses.create(input=[*user(TEXT), *user(input_image(b"text"))], instructions="Hi", **brief)
    with pytest.raises(openai.BadRequestError, match="has an image"):
        vision.client.responses.create(input=[{"type": "reasoning", "content": [input_image(FIRST)]}], **brief)


def test_a_listed_host_is_fetched_from_with_nothing_of_the_clients(vision, listed, unlisted, seen, monkeypatch):
    for name in ("HTTP_PROXY", "http_proxy", "ALL_PROXY"):
        monkeypatch.setenv(name, unlisted.url)
    listed.requests.clear()
    source = {"type": "url", "url": f"{listed.url}/redirect?/a.png"}
    vision.chat(user(url_part(source["url"]), url_part(source["url"])))
    vision.post("/v1/messages/count_tokens", messages=user({"type": "image", "source": source}))
    assert seen == [["user", FIRST, FIRST], ["user", FIRST]] and len(listed.requests) == 4
    names = {name.lower() for headers in listed.requests for name in headers}
    assert names == {"host", "accept", "accept-encoding", "user-agent"}


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("http://{unlisted}/a.png", "--allowed-media-domains"),
        ("http://{listed}/redirect?http://{unlisted}/a.png", "redirects to the host"),
        ("http://{listed}/redirect?//{unlisted}/a.png", "redirects to the host"),
        ("http://{listed}/redirect?file://{file}", "scheme"),
        ("http://{listed}@{unlisted}/a.png", "password"),
        ("http://name:secret@{listed}/a.png", "password"),
        ("http://{listed}/loop", "more than 5"),
        ("http://{listed}/missing?secret", "status 404"),
        ("http://{listed}/gzip", "compressed"),
        ("http://{listed}/cut", "could not be fetched"),
        ("https://{listed}/a.png", "could not be fetched"),
        ("http://{listed}:x/a.png", "malformed"),
        ("file://{file}", "no local files"),
        ("{file}", "The image is"),
    ],
)
def test_a_url_is_refused_with_its_cause(vision, listed, unlisted, tmp_path, url, problem):
    (file := tmp_path / "a.png").write_bytes(FIRST)
    message = refused(vision, url.format(listed=listed.host, unlisted=unlisted.host, file=file))
    assert problem in message and "secret" not in message and not unlisted.requests


def test_a_slow_host_times_out_and_holds_up_nobody(vision, listed):
    listed.requests.clear()
    with ThreadPoolExecutor() as threads:
        slow = threads.submit(refused, vision, f"{listed.url}/slow")
        until(lambda: listed.requests)
        assert vision.chat(user(url_part(f"{listed.url}/a.png"))).choices and not slow.done()
        vision.skip(31)
        assert "took over 30 s" in slow.result(PATIENCE)


def test_an_endless_file_stops_at_the_limit(vision, listed):
    init = _Downloads.__init__
    with patch.object(_Downloads, "__init__", lambda self, _, *rest: init(self, 2 << 20, *rest)):
        assert "over the limit of 2 MiB" in refused(vision, f"{listed.url}/endless")
    vision.wait_until_idle()


@pytest.mark.parametrize("host", ["https://example.com", "*.example.com", "example.com/images", "*"])
def test_the_flag_takes_only_whole_hosts(host):
    with pytest.raises(StartupError, match="--allowed-media-domains"):
        Options(allowed_media_domains=(host,))


def test_the_page_sends_what_is_attached_pasted_and_dropped(vision, server, seen):
    def transfer(page, event, field):
        page.locator("#message").evaluate(
            """(box, [event, field, bytes]) => {
              const data = new DataTransfer();
              data.items.add(new File([new Uint8Array(bytes)], `${event}.png`, { type: "image/png" }));
              const Kind = event === "paste" ? ClipboardEvent : DragEvent;
              box.dispatchEvent(new Kind(event, { [field]: data, bubbles: true, cancelable: true }));
            }""",
            [event, field, list(SECOND)],
        )

    with chromium() as browser:
        with visiting(browser, vision.url, viewport={"width": 360, "height": 700}) as page:
            with page.expect_file_chooser() as chooser:
                page.get_by_role("button", name="Attach").click()
            chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": FIRST})
            transfer(page, "paste", "clipboardData")
            transfer(page, "drop", "dataTransfer")
            page.get_by_label("Remove paste.png").click()
            expect(page.locator("#attached canvas").first).to_have_attribute("width", "192")
            assert page.evaluate("document.documentElement.scrollWidth") == 360
            page.locator("#most").evaluate("box => box.value = 2")
            page.get_by_label("Message").fill(QUESTION)
            page.get_by_label("Message").press("Enter")
            expect(page.locator(".assistant small")).to_contain_text("2 tokens")
            expect(page.locator(".user canvas")).to_have_count(2)
            assert seen == [["user", FIRST, SECOND, QUESTION]]
        with visiting(browser, server.url) as page:
            expect(page.locator("#playground")).to_be_visible()
            transfer(page, "drop", "dataTransfer")
            assert page.locator("#attach").is_hidden() and page.locator("#attached").is_hidden()
