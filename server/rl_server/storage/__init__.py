"""What the server keeps on disk. docs/server.md lists the files."""
