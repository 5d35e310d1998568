"""The one port: WebSocket for games, HTTP for people and monitors."""
