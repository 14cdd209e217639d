"""Views of a job and its dataset, for the terminal and as a page."""
