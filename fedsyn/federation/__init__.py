"""Messages, the server's handle on its clients, the client's side, and the engines."""
