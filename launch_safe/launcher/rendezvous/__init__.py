"""How the launchers of a job find each other, and notice that one is gone."""
