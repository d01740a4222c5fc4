"""Remakes docs/terminal.png from the real output of the README's commands. It needs Chromium.

.venv/bin/python scripts/picture.py
"""

import io
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from PIL import Image, ImageOps
from rich.console import Console
from rich.terminal_theme import SVG_EXPORT_THEME
from rich.text import Text

PICTURE = Path(__file__).resolve().parents[1] / "docs" / "terminal.png"
COLUMNS = 110
SIZES = "--batch-sizes '512,64;8,2048'"
COMMANDS = [f"run {SIZES} -o sizes.json", f"params {SIZES}"]
PAGE = """<meta charset="utf-8">
<body style="margin: 0; color: {foreground}; background: {background}">
<pre style="margin: 0; font: 14px/18px 'DejaVu Sans Mono', monospace">{code}</pre>"""
BACKGROUND = tuple(SVG_EXPORT_THEME.background_color)


def terminal_page(folder: Path) -> str:
    console = Console(record=True, width=COLUMNS, file=io.StringIO())
    environment = os.environ | {"COLUMNS": str(COLUMNS), "FORCE_COLOR": "1", "NO_COLOR": ""}
    for command in COMMANDS:
        words = [sys.executable, "-m", "embbench", *shlex.split(command)]
        output = subprocess.check_output(words, cwd=folder, env=environment, text=True)
        console.print(Text(f"$ scripts/embbench {command}", "bold cyan"))
        console.print(Text.from_ansi(output.rstrip()), end="\n\n")
    return console.export_html(theme=SVG_EXPORT_THEME, code_format=PAGE, inline_styles=True)


def main(folder: Path) -> None:
    page, screenshot = folder / "page.html", folder / "page.png"
    page.write_text(terminal_page(folder), encoding="utf-8")
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={folder / 'browser'}"]
    flags = ["--window-size=1200,1600", f"--screenshot={screenshot}"]
    subprocess.run([*browser, *flags, page.as_uri()], check=True, capture_output=True)
    image = Image.open(screenshot).convert("RGB")
    is_text = image.point([int(level != back) for back in BACKGROUND for level in range(256)])
    ImageOps.expand(image.crop(is_text.getbbox()), 16, BACKGROUND).save(PICTURE, optimize=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
