from tests.support.fixtures import join  # noqa: F401
from tests.support.graphs import few_exports  # noqa: F401
