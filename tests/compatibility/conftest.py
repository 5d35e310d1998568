from tests.support.fixtures import join, serve  # noqa: F401
from tests.support.graphs import few_exports  # noqa: F401
