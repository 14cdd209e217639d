"""Start or join Ray, and check that it can run the job."""
