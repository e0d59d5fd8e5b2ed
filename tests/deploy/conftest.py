"""The image and the charts. `.ci/deploy` fetches their tools and runs these; `make test` takes the quick."""

import re
from pathlib import Path

import pytest
import yaml

from tests.deploy.tools import LIBRARY, from_the_page, run

QUICK = "test_generated.py"


def pytest_ignore_collect(collection_path, config):
    if not (Path(__file__).parents[2] / "Dockerfile").exists():
        return True  # a copy of the tests, for an installed build
    asked_for = config.args_source is pytest.Config.ArgsSource.ARGS
    return None if asked_for or collection_path.name == QUICK else True


@pytest.fixture(scope="module")
def chart(tmp_path_factory):
    """Call it with the text of the user's template."""
    folder = tmp_path_factory.mktemp("charts") / "orders"
    (folder / "templates").mkdir(parents=True)
    dependency = re.sub(r"file://\S+", f"file://{LIBRARY}", from_the_page("Chart.yaml"))
    (folder / "Chart.yaml").write_text(f"apiVersion: v2\nname: orders\nversion: 1.0.0\n{dependency}")
    (folder / "values.yaml").write_text(from_the_page("values.yaml"))
    run("helm", "dependency", "build", "--skip-refresh", folder)

    def chart(*objects):
        text = "---\n".join(item if isinstance(item, str) else yaml.safe_dump(item) for item in objects)
        wrapped = re.sub(
            r"apiVersion.*…[^\n]*\n",
            lambda _: text,
            from_the_page("templates/deployment.yaml"),
            flags=re.DOTALL,
        )
        (folder / "templates/deployment.yaml").write_text(wrapped)
        return folder

    return chart
