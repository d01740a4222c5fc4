"""Results go to stdout in the chosen format, and everything else to stderr."""

import sys
import threading
import time
from dataclasses import dataclass

from embbench.commands.answers import Answer, Front
from embbench.render.blocks import Text, Tone, printable
from embbench.render.formats import terminal
from embbench.render.formats.plain_text import inert, to_csv, to_markdown
from embbench.report.writing import to_json

_LONGEST_SILENCE_S = 20.0
_TICK_S = 2.0  # seldom, since the ticking thread shares the cores with the kernel
_ERASE_LINE = "\r\x1b[K"


@dataclass
class Terminal(Front):
    """On a terminal, one line shows what is being done. A log gets it after each long silence."""

    def __post_init__(self) -> None:
        self._lock = threading.Lock()
        self._closed = threading.Event()
        self._doing = ""
        self._began = self._last_line = time.monotonic()

    def deliver(self, answer: Answer, result: object = None) -> None:
        self.close()
        syntax = self.format
        if syntax == "table":
            text = terminal.to_text(answer.view().answer_last(), sys.stdout)
        elif syntax == "markdown":
            text = to_markdown(answer.view().answer_first())
        elif syntax == "html":
            from embbench.render.formats.html import to_html  # jinja2 is slow to import

            text = to_html(answer.plotted or answer.data, answer.view())
        elif syntax == "csv":
            text = to_csv(answer.rows())
        else:  # the formats of other tools are JSON too
            syntax, text = "json", to_json(answer.data) + "\n"
        print(inert(text, syntax), end="", flush=True)
        for aside in answer.asides:
            self.say(aside, "warning")

    def say(self, message: str, tone: Tone = "plain") -> None:
        self._write(terminal.to_text([Text(message, tone)], sys.stderr, keeps_words=True))

    def fail(self, message: str) -> None:
        self._write(inert(f"Error: {printable(message)}\n"))

    def _write(self, text: str) -> None:
        """Over the line that shows what is being done."""
        erase = _ERASE_LINE if self._doing and sys.stderr.isatty() else ""
        print(erase + text, end="", file=sys.stderr, flush=True)
        self._last_line = time.monotonic()

    def begin(self, doing: str) -> None:
        if not self._doing:  # and no sooner, since `dist` first forks its ranks
            threading.Thread(target=self._keep_ticking, daemon=True).start()
        self._doing = doing

    def _keep_ticking(self) -> None:
        while not self._closed.wait(_TICK_S):
            self.tick()

    def tick(self) -> None:
        now = time.monotonic()
        status = printable(f"{now - self._began:,.0f} s: {self._doing}")
        with self._lock:
            if self._closed.is_set():
                return
            if sys.stderr.isatty():
                self._write(status[: terminal.console_for(sys.stderr).width - 1])
            elif now - self._last_line >= _LONGEST_SILENCE_S:
                self.say(status)

    def close(self) -> None:
        """Nothing is being done any more."""
        with self._lock:
            self._closed.set()
            self._write("")
