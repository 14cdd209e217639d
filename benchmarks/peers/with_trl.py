"""Usage: with_trl.py text|chat CORPUS TOKENIZER OUTPUT PROCESSES LENGTH

Tokenize with a batched `datasets.map`, then TRL's `pack_dataset`. Both write Arrow files.
"""

import sys
from typing import Any

import datasets
import tokenizers_1
from transformers import PreTrainedTokenizerFast
from trl import pack_dataset

if __name__ == "__main__":
    kind, corpus, folder, output, processes, length = sys.argv[1:]
    tokenizer: Any = PreTrainedTokenizerFast.from_pretrained(folder)
    records = datasets.load_dataset("json", data_dir=corpus, split="train", cache_dir=output)

    def texts(batch: dict[str, Any]) -> dict[str, Any]:
        if tokenizers_1.FOLDER:
            return {"input_ids": tokenizers_1.encode(f"{folder}/tokenizer.json", batch["text"], tokenizer.eos_token_id)}
        return {"input_ids": [[*ids, tokenizer.eos_token_id] for ids in tokenizer(batch["text"])["input_ids"]]}

    def chats(batch: dict[str, Any]) -> dict[str, Any]:
        return {"input_ids": tokenizer.apply_chat_template(batch["messages"], return_dict=True)["input_ids"]}

    function = texts if kind == "text" else chats
    tokens = records.map(function, batched=True, num_proc=int(processes), remove_columns=records.column_names)
    strategy = "bfd_split" if kind == "text" else "bfd"
    rows = pack_dataset(tokens, int(length), strategy, {"num_proc": int(processes)})
    print(f"rows: {len(rows)}")
