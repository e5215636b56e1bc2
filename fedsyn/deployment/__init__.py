"""Real sites: their settings and rules, the server's roll call, and the commands for both."""
