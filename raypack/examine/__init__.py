"""Looking at jobs and datasets: preview, inspect, verify and locate."""
