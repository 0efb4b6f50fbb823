"""The system's Firefox through WebDriver BiDi. Playwright needs commands that only its own build has."""

import itertools
import json
import shutil
from contextlib import contextmanager

from websockets.sync.client import connect

from tests.processes import Process, eventually, free_port

_PATIENCE = 120  # seconds
_PREFERENCES = (
    'user_pref("network.dns.disabled", true);\n'  # so that it can reach nothing but our own address
    'user_pref("general.smoothScroll", false);\n'  # or a target may glide away from the pointer
)


def find_firefox():
    return shutil.which("firefox-esr") or shutil.which("firefox")


class _Browser(Process):
    def ready(self):
        return "WebDriver BiDi listening" in self.log


@contextmanager
def firefox(folder):
    """A tab, which fails on leaving if a script raised or broke the page's policy."""
    port, profile = free_port(), folder / "profile"
    profile.mkdir()
    (profile / "user.js").write_text(_PREFERENCES)
    command = [
        find_firefox(),
        "--headless",
        "--no-remote",
        "--profile",
        profile,
        "--remote-debugging-port",
        port,
    ]
    with (
        _Browser(command, folder / "firefox.log", {"HOME": str(folder)}),
        connect(f"ws://127.0.0.1:{port}/session", proxy=None, max_size=None) as socket,
    ):
        tab = Tab(socket)
        yield tab
    assert tab.errors == []


class Tab:
    def __init__(self, socket):
        self.errors, self._socket, self._ids = [], socket, itertools.count()
        self.send("session.new", capabilities={})
        self.send("session.subscribe", events=["log.entryAdded"])
        self.context = self.send("browsingContext.create", type="tab")["context"]

    def send(self, method, **params):
        self._socket.send(json.dumps({"id": next(self._ids), "method": method, "params": params}))
        while (message := json.loads(self._socket.recv(_PATIENCE)))["type"] == "event":
            if message["params"]["level"] == "error":
                self.errors.append(message["params"]["text"])
        assert message["type"] == "success", message
        return message["result"]

    def go(self, url):
        self.send("browsingContext.navigate", context=self.context, url=url, wait="complete")

    def find(self, selector, text=""):
        """Waits for the first visible match that holds the text, and until it has stopped moving."""
        script = f"""(async () => {{
            const one = [...document.querySelectorAll({json.dumps(selector)})]
                .find((one) => one.checkVisibility() && one.textContent.includes({json.dumps(text)}));
            one?.scrollIntoView({{ block: "center" }});
            const top = one?.getBoundingClientRect().top;
            await new Promise((done) => setTimeout(done, 100));
            return one?.isConnected && one.getBoundingClientRect().top === top ? one : null;
        }})()"""
        options = {"expression": script, "target": {"context": self.context}, "awaitPromise": True}
        found = eventually(
            lambda: self.send("script.evaluate", **options)["result"].get("sharedId"), _PATIENCE, 0.1
        )
        return {"sharedId": found}

    def click(self, selector, text=""):
        origin = {"type": "element", "element": self.find(selector, text)}
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": origin}
        self._perform(
            "pointer", [move, {"type": "pointerDown", "button": 0}, {"type": "pointerUp", "button": 0}]
        )

    def type(self, selector, text):
        """Into a field, or to choose in a menu."""
        arguments = {"functionDeclaration": "(one) => one.focus()", "arguments": [self.find(selector)]}
        self.send("script.callFunction", target={"context": self.context}, awaitPromise=False, **arguments)
        self._perform("key", [{"type": kind, "value": key} for key in text for kind in ("keyDown", "keyUp")])

    def choose_file(self, path):
        self.send(
            "input.setFiles", context=self.context, element=self.find("input[type=file]"), files=[str(path)]
        )

    def _perform(self, kind, actions):
        self.send(
            "input.performActions",
            context=self.context,
            actions=[{"type": kind, "id": kind, "actions": actions}],
        )
