"""The status page, on metrics that the test writes."""

from playwright.sync_api import expect

METRICS = """duplex_ready 1
duplex_slots 4
duplex_unit_lag_seconds_count {units}
duplex_missed_units_total {misses}
duplex_reply_delay_seconds_count {replies}
duplex_queue_wait_seconds_count {waits}
duplex_queue_wait_seconds_sum {waited_s}
"""


def test_a_newly_opened_page_is_measuring_and_then_says_what_time_its_figures_cover(page, page_url):
    counts = {"units": 900, "misses": 9, "replies": 50, "waits": 3, "waited_s": 300}
    page.route("**/metrics", lambda route: route.fulfill(body=METRICS.format(**counts)))
    page.clock.install(time=0)
    page.clock.pause_at(1000)
    page.goto(f"{page_url}status/")
    figures = page.locator("#queue-wait, #delay-count, #lag-title, #misses")
    expect(figures).to_have_text(["", "–", "Lag measuring", "–"])  # noqa: RUF001
    counts = {"units": 908, "misses": 10, "replies": 52, "waits": 4, "waited_s": 312}
    page.clock.fast_forward(2000)
    expect(figures).to_have_text(["Mean wait 12 s", "2", "Lag last 2 s", "1 of 8"])
