"""A client's side of a run, whether it is simulated or a real site."""
