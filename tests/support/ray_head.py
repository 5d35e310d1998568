"""`ray start`, kept from reaching beyond this machine."""

from ray.scripts.scripts import main

from rl_server.training.parallel.cluster import without_dashboard

if __name__ == "__main__":
    with without_dashboard():
        main()
