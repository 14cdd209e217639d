"""What runs the stages of a job: this process, a process for each CPU, or Ray."""
