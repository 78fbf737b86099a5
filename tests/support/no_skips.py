"""A pytest plugin under which a skip or an expected failure fails the run: `-p tests.support.no_skips`."""

import pytest


def pytest_sessionfinish(session):
    if hasattr(session.config, "workerinput"):
        return  # A pytest-xdist worker. Its reports go to the main process, which judges them.
    reporter = session.config.pluginmanager.get_plugin("terminalreporter")
    for outcome in ("skipped", "xfailed", "xpassed"):
        for report in reporter.stats.get(outcome, ()):
            reporter.write_line(f"Not allowed here: {report.nodeid} was {outcome}", red=True)
            session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
