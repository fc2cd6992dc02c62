"""Takes a picture of a report in Chromium, or prints it.

python -m benchmarks.screenshot run/report.html docs/images/search-report.png
"""

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import FloatRect, sync_playwright


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("page", type=Path, help="report.html or bringup.html")
    parser.add_argument("picture", type=Path, help="a .png file, or a .pdf for the printed form")
    parser.add_argument("--width", type=int, default=1104, help="of the window, in CSS pixels")
    parser.add_argument("--scale", type=float, default=1.5, help="picture pixels per CSS pixel")
    parser.add_argument("--sections", type=int, default=1, help="how many to show after the first screen")
    parser.add_argument("--whole", action="store_true", help="show the whole page")
    arguments = parser.parse_args()
    if not arguments.page.is_file():
        parser.error(f"{arguments.page} does not exist")
    if (chromium := shutil.which("chromium")) is None:
        parser.error("chromium is not on PATH")

    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium) as browser:
        page = browser.new_page(
            viewport={"width": arguments.width, "height": 800}, device_scale_factor=arguments.scale
        )
        page.goto(arguments.page.resolve().as_uri())
        headings = [] if arguments.whole else page.locator("h2").all()
        cut = headings[arguments.sections].bounding_box() if arguments.sections < len(headings) else None
        if arguments.picture.suffix == ".pdf":
            page.pdf(path=arguments.picture, format="A4")
        elif cut:
            clip = FloatRect(x=0, y=0, width=arguments.width, height=cut["y"] - 12)
            page.screenshot(path=arguments.picture, full_page=True, clip=clip)
        else:
            page.screenshot(path=arguments.picture, full_page=True)
    print(arguments.picture)


if __name__ == "__main__":
    main()
