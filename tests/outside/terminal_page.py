"""The xterm.js example in Chromium. It types each line of standard input, and answers with the screen."""

import json
import shutil
import sys

from playwright.sync_api import sync_playwright

with sync_playwright() as playwright:
    page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
    page.set_viewport_size({"width": 900, "height": 900})
    page.goto(sys.argv[1])
    for line in sys.stdin:
        match json.loads(line):
            case ["type", keys]:
                page.keyboard.type(keys)
            case ["press", key]:
                page.keyboard.press(key)
            case ["resize", _]:
                page.set_viewport_size({"width": 1200, "height": 1000})
            case ["reload", _]:
                page.reload()
            case ["screenshot", path]:
                page.screenshot(path=path)
        print(json.dumps(page.inner_text(".xterm-rows").replace("\xa0", " ")), flush=True)
