"""The kinds of finding, which are signs that the model would not see what the user meant.

A *loss* stops the job unless `allow` lists its kind. A *note* says that raypack did the right thing with unusual input.
Both are counted in the account's `warnings`. docs/errors.md shows these tables.
"""

from collections.abc import Collection, Mapping

from raypack.errors import FindingError

# Each of these makes a bad record.
RECORD_LOSSES = {
    "words_removed": "The chat template leaves out words of a trained turn, such as its reasoning.",
    "no_stop_token": "The assistant's turns do not end in a token that stops generation.",
    "turn_weight": "A turn has a weight other than 0 or 1. If allowed, it is trained on in full.",
    "unknown_role": "A message has a role that the chat template does not know. It is not trained on.",
    "prompt_differs": "An answer starts with a prompt of its own, which differs from the prompt column.",
    "no_prompt": "The two answers of a preference pair follow no prompt.",
    "unread_system": "A column seems to hold the system message, and is not read.",
    "unread_history": "A column holds earlier turns, and is not read.",
    "unread_tools": "A column holds tool definitions that do not reach the tokens.",
    "unread_template_argument": "A record has arguments for the chat template that have no effect.",
    "unread_images": "A column holds images, which raypack does not read.",
    "unread_audio": "A column holds audio, which raypack does not read.",
    "unread_videos": "A column holds videos, which raypack does not read.",
    "unread_mask": "A column holds a mask, labels or examples' lengths for the token ids, and is not read.",
    "null_column": "A column of the prompt or the template is null. If allowed, the record is dropped as `empty`.",
    "unfilled_placeholder": "A template seems to mean a column, but its placeholder is misspelt, as in `{{ ask }}`.",
    "uncut_list": "A list is as long as its tokens, and is not cut with them. It needs `per_token`.",
    "number_format": "A file with semicolons holds a number such as `3,5` or `1.200`. It needs `input.decimal_mark`.",
    "copies_differ": "Two records differ only in a value field, so `dedup` would keep both. It needs `dedup.by`.",
    "lost_tag": "A word gives no token, so its tag is left out.",
    "objective_token": "The text gives one of its objective's own tokens, such as a sentinel.",
}
# Each of these is about a source's files, or about all of its records together.
SOURCE_LOSSES = {
    "test_files": "One folder or glob gives both training and test files.",
    "passed_over_files": "A folder or glob has files that may be data, and that are not read.",
    "unknown_in_target": "Over 1% of a source's decoder targets or completions hold the unknown token.",
    "unknown_tokens": "In over half of a source's records, most tokens are unknown.",
    "uneven_split": "A side of the validation split that should have 20 records or more has under a third of them.",
    "engine_differs": "[The fast engine](tokenizers.md#engines) gave other ids than `tokenizers` for a sampled text.",
}
LOSSES = RECORD_LOSSES | SOURCE_LOSSES
NOTES = {
    "special_text": "A text spells a special token, and gets ordinary tokens for it.",
    "encrypted_reasoning": "A turn has reasoning that its provider has encrypted, which is left out.",
    "unknown_in_text": "A document holds the unknown token, and the model is trained to write it.",
}
ROWS_CORRECTED = "rows_corrected"  # lets a Loader's state over raw text resume although its rows may have changed
ALLOWABLE = (*LOSSES, ROWS_CORRECTED)


def with_allow_advice(kind: str, message: str) -> str:
    return f"{message} To accept this, set allow: [{kind}]."


def refuse_losses(found: Mapping[str, str], allow: Collection[str]) -> None:
    """Raises one error for all the findings that are losses and are not allowed. `found` has each kind's message."""
    if kinds := [kind for kind in found if kind in LOSSES and kind not in allow]:
        lines = [with_allow_advice(kind, found[kind]) for kind in kinds]
        together = [f"To accept all of these, set allow: [{', '.join([*allow, *kinds])}]."] if kinds[1:] else []
        raise FindingError("\n".join(lines + together))
