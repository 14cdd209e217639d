"""The only code that knows the older formats of datasets and of Loader states. It puts them in today's terms."""
