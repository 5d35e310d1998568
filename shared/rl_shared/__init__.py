"""What client and server must agree on, bit for bit. No sockets, threads, files or clock."""
