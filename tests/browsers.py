"""A common interface to Chromium and Firefox, for the tests that run in both."""

import contextlib
import itertools
import json
import re
import shutil
import subprocess
import time

import pytest

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
FIREFOX = shutil.which("firefox-esr") or shutil.which("firefox")
_TIMEOUT_SECONDS = 60


@contextlib.contextmanager
def launch_chromium():
    if not CHROMIUM:
        pytest.skip("Chromium is not installed")
    with pytest.importorskip("playwright.sync_api").sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM)


@contextlib.contextmanager
def open_page(browser, path, **options):
    """Yield a Chromium page, then assert that it logged no error and made no network request."""
    errors, requests = [], []
    with browser.new_page(offline=True, **options) as page:
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("request", lambda request: requests.append(request.url))
        page.goto(path.as_uri())
        yield page
    assert errors == []
    assert [url for url in requests if not url.startswith(("data:", "blob:"))] == [path.as_uri()]


class ChromiumTab:
    def __init__(self, page):
        self.page = page

    def evaluate(self, expression):
        return self.page.evaluate(expression)

    def download(self, selector):
        """Click the element at ``selector``, and return the download's name and content."""
        with self.page.expect_download() as event:
            self.page.click(selector)
        return event.value.suggested_filename, event.value.path().read_bytes()


class FirefoxTab:
    """A WebDriver BiDi client, because Playwright supports only its own build of Firefox."""

    def __init__(self, socket, downloads):
        self._socket, self._downloads, self._ids = socket, downloads, itertools.count()
        self._send("session.new", capabilities={})
        self._context = self._send("browsingContext.create", type="tab")["context"]

    def open(self, path, viewport):
        self._send("browsingContext.setViewport", context=self._context, viewport=viewport)
        url = path.as_uri()
        self._send("browsingContext.navigate", context=self._context, url=url, wait="complete")

    def evaluate(self, expression):
        response = self._send(
            "script.evaluate",
            expression=f"(async () => JSON.stringify(await ({expression}) ?? null))()",
            target={"context": self._context},
            awaitPromise=True,
            userActivation=True,
        )
        assert response["type"] == "success", response
        return json.loads(response["result"]["value"])

    def download(self, selector):
        """Click the element at ``selector``, and return the download's name and content."""
        self.evaluate(f"document.querySelector({json.dumps(selector)}).click()")
        for _ in range(20 * _TIMEOUT_SECONDS):
            files = list(self._downloads.iterdir())
            with contextlib.suppress(FileNotFoundError):  # a partial file has just been renamed
                if len(files) == 1 and files[0].suffix != ".part" and files[0].stat().st_size:
                    content = files[0].read_bytes()
                    files[0].unlink()
                    return files[0].name, content
            time.sleep(0.05)
        raise TimeoutError(f"clicking {selector} downloaded no file")

    def close(self):
        self._send("browser.close")

    def _send(self, method, **params):
        request_id = next(self._ids)
        self._socket.send(json.dumps({"id": request_id, "method": method, "params": params}))
        while (response := json.loads(self._socket.recv(_TIMEOUT_SECONDS))).get("id") != request_id:
            pass
        assert response["type"] == "success", response
        return response["result"]


@contextlib.contextmanager
def launch_firefox(profile_directory):
    if not FIREFOX:
        pytest.skip("Firefox is not installed")
    client = pytest.importorskip("websockets.sync.client")
    downloads = profile_directory / "downloads"
    downloads.mkdir()
    preferences = {
        "browser.download.folderList": 2,
        "browser.download.dir": str(downloads),
        "browser.download.alwaysOpenPanel": False,
        "browser.download.viewableInternally.enabledTypes": "",
        "network.dns.disabled": True,
        "dom.ipc.processPrelaunch.enabled": False,
    }
    lines = (f'user_pref("{key}", {json.dumps(value)});' for key, value in preferences.items())
    (profile_directory / "user.js").write_text("\n".join(lines))
    command = [
        FIREFOX,
        "--headless",
        "--no-remote",
        "--profile",
        profile_directory,
        "--remote-debugging-port=0",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            matches = (re.search(rb"listening on (ws://\S+)", line) for line in process.stderr)
            address = next(filter(None, matches), None)
            if address is None:
                pytest.skip("Firefox is installed, but does not start")
            url = f"{address[1].decode()}/session"
            with client.connect(url, proxy=None, max_size=None) as socket:
                tab = FirefoxTab(socket, downloads)
                yield tab
                tab.close()
            process.wait(_TIMEOUT_SECONDS)
        finally:
            process.kill()
