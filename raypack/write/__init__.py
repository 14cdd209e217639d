"""Writing a dataset, in four steps: survey the folder, plan each chunk, execute the plan, and commit."""
