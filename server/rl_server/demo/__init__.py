"""`rl-server demo`: the whole product on one machine."""
