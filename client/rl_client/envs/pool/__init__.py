"""One worker process for each environment, for programs that must not be shared or called from two threads.

A worker holds an environment and nothing else. The parent holds the one `Client`, and chooses the actions for
all of them. So a PC downloads each update once, and no finished step is lost when a worker dies.

Threads: in the parent, one for each worker. In a worker, only the main thread.
May import: the rest of `envs`, and what that may.
"""
