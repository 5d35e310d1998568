from tests.support.graphs import few_exports  # noqa: F401
