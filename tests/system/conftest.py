from tests.support.fixtures import between, client_command, join, no_detours, serve, trained_on  # noqa: F401
from tests.support.graphs import few_exports  # noqa: F401
