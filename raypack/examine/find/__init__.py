"""`raypack find`: the examples of written data that hold given texts, and the steps at which a run saw them."""
