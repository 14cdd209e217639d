"""The spellings of model providers' APIs. Each module translates one into the usual messages, parts and tools.

A usual part has the type `text` or `reasoning` with a `text`, `tool_call` with an `id`, a `name` and `arguments`,
`tool_result` with an `id`, a `name` and `content`, or `opaque`. A module gives back unchanged what it does not know.
"""

OPAQUE = {"type": "opaque"}  # reasoning that the provider has encrypted
