"""A pytest plugin that keeps the plain run short. `--exhaustive` runs all that it leaves out.

A test marked `rotate("engine")` runs each combination of its other parameters on one engine, and the
engines take turns. Every value of every parameter must still meet every engine, or collection fails.
"""

from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings


def pytest_addoption(parser):
    parser.addoption(
        "--exhaustive", action="store_true", help="run every combination, and more random examples"
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "rotate(name): this parameter's values take turns among the cases")
    settings.register_profile(
        "seeded",
        max_examples=100 if config.getoption("exhaustive") else 30,
        derandomize=True,
        deadline=None,
        database=None,
        suppress_health_check=list(HealthCheck),
    )
    settings.load_profile("seeded")


@pytest.fixture
def exhaustive(request):
    """For a test that can do more of the same, such as more seeds."""
    return request.config.getoption("exhaustive")


@pytest.hookimpl(tryfirst=True)  # Before `-k` takes any case away.
def pytest_collection_modifyitems(config, items):
    if config.getoption("exhaustive") or any("[" in argument for argument in config.args):
        return  # A case that is asked for by name always runs.
    tests = defaultdict(list)
    for item in items:
        if marker := item.get_closest_marker("rotate"):
            tests[item.parent, item.originalname, marker.args[0]].append(item)
    left_out = {case for (*_, name), cases in tests.items() for case in _out_of_turn(cases, name)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


def _out_of_turn(cases, name):
    values = defaultdict(dict)  # For each parameter, the number of each value.
    rows = {
        case: {
            key: values[key].setdefault(id(value), len(values[key]))
            for key, value in case.callspec.params.items()
        }
        for case in cases
    }
    kept = {case for case, row in rows.items() if sum(row.values()) % len(values[name]) == 0}

    def pairs(some):
        return {(key, number, rows[case][name]) for case in some for key, number in rows[case].items()}

    if pairs(kept) != pairs(cases):
        raise pytest.UsageError(f"{cases[0].originalname} has too few cases to rotate {name!r} among them")
    return set(cases) - kept
