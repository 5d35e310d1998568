"""`rl-client bridge`, which gives the client to games in other languages. docs/engines.md has its protocols.

    listener.py     the port on loopback
    json_lines.py   the bridge's own protocol, whose lines `requests.py` reads
    godot.py        the protocol of Godot RL Agents, whose spaces `godot_spaces.py` reads
    agents.py       one game's episodes, by the ids that the game gave them
    policies.py     the clients or exported files, which all games share
    values.py       observations and actions as JSON holds them

Threads: one for each game, and the main thread, which accepts them.
May import: anything in `rl_client` and `rl_shared`, except `cli`.
"""
