"""Takes `--device` and its back end from the tests, and ends the run with a line for each kernel."""

from tests.conftest import device, ops, pytest_addoption, pytest_configure  # noqa: F401


def pytest_terminal_summary(terminalreporter):
    passed = terminalreporter.getreports("passed")
    if timed := [dict(report.user_properties) for report in passed if report.user_properties]:
        terminalreporter.section("a launch of each kernel, and its share of the memory limit")
    for figures in timed:
        terminalreporter.line("{kernel:<28}{launch_us:>12,.1f} us{share_of_limit:>7.0%}".format(**figures))
