"""A pytest plugin that chooses tests by their parameter world_size, which -k can't see."""

from typing import Any


def pytest_addoption(parser: Any) -> None:
    parser.addoption("--ranks", choices=("one", "several"))
    parser.addoption("--last", type=int, default=0, help="run only the last so many")


def pytest_collection_modifyitems(config: Any, items: list[Any]) -> None:
    def ranks(item: Any) -> str:
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        return "one" if parameters.get("world_size") == 1 else "several"

    chosen = [item for item in items if ranks(item) == config.getoption("ranks")]
    items[:] = chosen[-config.getoption("last") :]
