"""The libraries that turn text into ids, behind one interface."""
