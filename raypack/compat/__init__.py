"""Drop-ins for the batching code of five older libraries, a module for each. Each lists what it changes."""
