"""Lets ranks wait for each other and agree, through the job's store."""
