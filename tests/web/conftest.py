import pytest

from tests.web.browsing import chromium, tapped_page
from tests.web.stand_in import StandIn, page_files


# Playwright's sync API keeps an event loop running, so it must be gone before any asyncio test starts.
@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    with tapped_page(browser) as page:
        yield page


@pytest.fixture(scope="module")
def page_url():
    with page_files() as url:
        yield url


@pytest.fixture
def stand_in(page, page_url):
    return StandIn(page, page_url)
