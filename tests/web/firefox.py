"""Drives the system's Firefox over WebDriver BiDi, with a sound server of its own.

Playwright cannot: it needs its own build of Firefox, or BiDi commands that Debian's does not have yet.
"""

import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Thread

import pytest
from websockets.sync.client import ClientConnection, connect

from tests.web.browsing import MICROPHONE, PATIENCE_MS, TAP

PREFERENCES = {
    "media.navigator.permission.disabled": True,
    # No name is looked up, and whatever would call home is off besides.
    "network.dns.disabled": True,
    "network.proxy.type": 0,
    "network.trr.mode": 5,
    "app.normandy.enabled": False,
    "app.update.disabledForTesting": True,
    "browser.newtabpage.enabled": False,
    "browser.region.network.url": "",
    "browser.safebrowsing.blockedURIs.enabled": False,
    "browser.safebrowsing.downloads.enabled": False,
    "browser.safebrowsing.malware.enabled": False,
    "browser.safebrowsing.phishing.enabled": False,
    "browser.search.update": False,
    "browser.startup.homepage_override.mstone": "ignore",
    "browser.startup.page": 0,
    "datareporting.healthreport.uploadEnabled": False,
    "datareporting.policy.dataSubmissionEnabled": False,
    "datareporting.usage.uploadEnabled": False,
    "dom.push.connection.enabled": False,
    "extensions.blocklist.enabled": False,
    "extensions.getAddons.cache.enabled": False,
    "extensions.systemAddon.update.enabled": False,
    "extensions.update.enabled": False,
    "media.gmp-manager.updateEnabled": False,
    "media.peerconnection.enabled": False,
    "network.captive-portal-service.enabled": False,
    "network.connectivity-service.enabled": False,
    "services.settings.server": "data:,#remote-settings-dummy/v1",
    "toolkit.telemetry.server": "",
    "toolkit.telemetry.unified": False,
}


class FirefoxPage:
    """The few methods of Playwright's `Page` that a call needs."""

    def __init__(self, socket: ClientConnection):
        self.errors = []
        self._socket, self._ids = socket, itertools.count()
        self._command("session.new", capabilities={})
        self._command("session.subscribe", events=["log.entryAdded"])
        self._tab = self._command("browsingContext.getTree")["contexts"][0]["context"]

    def add_init_script(self, script):
        self._command("script.addPreloadScript", functionDeclaration=f"() => {{ {script} }}")

    def goto(self, url):
        self._command("browsingContext.navigate", context=self._tab, url=url, wait="complete")

    def evaluate(self, script, arg=None):
        expression = f"""(async (found) => JSON.stringify(
            await (typeof found === "function" ? found({json.dumps(arg)}) : found) ?? null))({script})"""
        answer = self._command(
            "script.evaluate", expression=expression, target={"context": self._tab}, awaitPromise=True
        )
        assert answer["type"] == "success", answer["exceptionDetails"]["text"]
        return json.loads(answer["result"]["value"])

    def wait_for_function(self, script, arg=None):
        for _ in range(PATIENCE_MS // 100):
            if value := self.evaluate(script, arg):
                return value
            time.sleep(0.1)
        raise TimeoutError(f"{script}\n{self.evaluate('document.body.innerText')}")

    def click(self, selector):
        """With the mouse, since only a real click lets a page make sound."""
        x, y = self.wait_for_function(
            """(selector) => {
                const target = document.querySelector(selector);
                if (!target?.checkVisibility() || target.disabled) return null;
                target.scrollIntoView({ block: "center" });
                const { x, y, width, height } = target.getBoundingClientRect();
                return [x + width / 2, y + height / 2].map(Math.round);
            }""",
            selector,
        )
        steps = [
            {"type": "pointerMove", "x": x, "y": y},
            *({"type": f"pointer{way}", "button": 0} for way in ("Down", "Up")),
        ]
        self._command(
            "input.performActions", context=self._tab, actions=[{"type": "pointer", "id": "mouse", "actions": steps}]
        )
        self._command("input.releaseActions", context=self._tab)

    def select_option(self, selector, value):
        self.wait_for_function(
            """([selector, value]) => {
                const select = Object.assign(document.querySelector(selector), { value });
                return select.value === value && select.dispatchEvent(new Event("input"));
            }""",
            [selector, value],
        )

    def _command(self, method, **params):
        self._socket.send(json.dumps({"id": (number := next(self._ids)), "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(PATIENCE_MS / 1000))).get("id") != number:
            if message.get("params", {}).get("type") == "javascript" and message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]


@contextmanager
def firefox_page() -> Iterator[FirefoxPage]:
    """As `tapped_page` gives one in Chromium."""
    executable = shutil.which("firefox-esr") or shutil.which("firefox")
    if not (executable and shutil.which("pulseaudio")):
        pytest.skip("needs Firefox and PulseAudio on PATH (Debian: apt-get install firefox-esr pulseaudio)")
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home, _sound_server(Path(home)) as env:
        lines = (f"user_pref({json.dumps(name)}, {json.dumps(value)});\n" for name, value in PREFERENCES.items())
        Path(home, "user.js").write_text("".join(lines))
        # Without the first, a release build ignores `services.settings.server`.
        switches = {"MOZ_REMOTE_SETTINGS_DEVTOOLS": "1", "MOZ_CRASHREPORTER_DISABLE": "1"}
        command = [executable, "--headless", "--no-remote", "--profile", home, "--remote-debugging-port=0"]
        with (
            _running(command, env | switches, r"BiDi listening on (ws://127\.0\.0\.1:\d+)") as address,
            connect(f"{address[1]}/session", proxy=None, max_size=None, open_timeout=PATIENCE_MS / 1000) as socket,
        ):
            page = FirefoxPage(socket)
            page.add_init_script(TAP.read_text())
            yield page
            assert not page.errors


@contextmanager
def _sound_server(home: Path) -> Iterator[dict[str, str]]:
    """Firefox runs no audio without a device. This has a silent loudspeaker, and a microphone that plays a file."""
    socket = home / "pulse.socket"
    env = {"PATH": os.environ["PATH"], "HOME": str(home), "XDG_RUNTIME_DIR": str(home)}
    env["PULSE_SERVER"] = f"unix:{socket}"
    (script := home / "devices.pa").write_text(f"""
        load-module module-null-sink sink_name=loudspeaker norewinds=1
        load-module module-null-sink sink_name=room norewinds=1
        load-module module-remap-source source_name=microphone master=room.monitor
        set-default-sink loudspeaker
        set-default-source microphone
        load-module module-native-protocol-unix socket={socket} auth-anonymous=1
    """)
    server = ["pulseaudio", "-n", "--file", script, "--exit-idle-time=-1", "--log-level=info", "--log-target=stderr"]
    speaking = ["sh", "-c", 'while paplay --verbose --device=room "$0"; do :; done', MICROPHONE]
    with _running(server, env, "startup complete"), _running(speaking, env, "Connected to device"):
        yield env


@contextmanager
def _running(command: list[object], env: dict[str, str], ready: str) -> Iterator[re.Match[str]]:
    """Yields once the program has written a line that matches `ready`."""
    with subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True, start_new_session=True) as process:
        try:
            found = next(filter(None, (re.search(ready, line) for line in process.stderr)), None)
            assert found, f"{command[0]} exited with {process.wait()}."
            Thread(target=process.stderr.read, daemon=True).start()  # or a full pipe would stop it
            yield found
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
