"""Takes the manual's picture of the dashboard, after two games have played LunarLander in real time."""

import argparse
import time

from benchmarks import results
from rl_server.cli.processes import Processes
from tests.support.browser import new_page, sign_in

_SIZE = {"width": 1200, "height": 1000}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=8)
    minutes = parser.parse_args().minutes
    with Processes() as processes, new_page() as page:
        processes.start_server("--seed=1", "--max-upload=64kbit")
        for name in ("desktop", "laptop"):
            processes.start_client("LunarLander-v3", "--fps=60", "--evaluate-every=5", f"--name={name}")
        time.sleep(60 * minutes)
        page.set_viewport_size(_SIZE)
        page.goto(f"http://127.0.0.1:{processes.port}")
        sign_in(page, processes.token)
        page.locator("#charts canvas").first.wait_for()
        page.wait_for_timeout(15_000)  # The clients' rates need a few polls.
        page.screenshot(path=results.path("dashboard.png"))


if __name__ == "__main__":
    main()
