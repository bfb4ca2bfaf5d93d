"""What the processes of a job agree on through its store."""
