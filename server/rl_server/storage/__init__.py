"""What the server keeps on disk. docs/storage.md lists the files."""
