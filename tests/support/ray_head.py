"""`ray start`, kept from reaching beyond this machine."""

import tempfile

from ray.scripts.scripts import main

from rl_server.training.parallel.ray_workaround import kept_off_the_network

if __name__ == "__main__":
    with kept_off_the_network(tempfile.gettempdir()):
        main()
