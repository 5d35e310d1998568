"""One process for each game, for programs that must not be copied, shared or called from two threads.

A worker holds a game and nothing else. The parent holds the one `Client`, and acts for all of them. So a PC
downloads each update once, and a worker that dies takes no finished step with it.
"""
