import pytest
from harness.browser import Console, chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as opened:
        yield opened


@pytest.fixture
def console_of(browser):
    """Opens tabs, which must raise no error, ask no other host, and put no key in a URL."""
    consoles = []

    def open_console(server, view="", **options):
        consoles.append(Console(browser, server, **options))
        return consoles[-1].open(view)

    yield open_console
    for console in consoles:
        console.context.close()
    for console in consoles:
        assert console.errors == []
        for url in console.requested:
            assert url.startswith(f"{console.server.url}/")
            assert "e2b_" not in url
