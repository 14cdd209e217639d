"""Drop-ins for the batching code of five older libraries, a module for each. docs/drop-ins.md lists the changes."""
