from tests.support.fixtures import serve  # noqa: F401
