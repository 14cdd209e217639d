"""Usage: with_sft_trainer.py CORPUS TOKENIZER OUTPUT PROCESSES LENGTH

TRL's own preparation of chats, which SFTTrainer does as it is built. The model is tiny, and never runs.
"""

import sys
from typing import Any

import datasets
import transformers
import trl

if __name__ == "__main__":
    corpus, folder, output, processes, length = sys.argv[1:]
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig.from_dict(sizes))
    records = datasets.load_dataset("json", data_dir=corpus, split="train", cache_dir=output)
    settings = trl.SFTConfig(
        output, packing=True, max_length=int(length), dataset_num_proc=int(processes), use_cpu=True, bf16=False
    )
    trainer: Any = trl.SFTTrainer(model, settings, train_dataset=records, processing_class=tokenizer)
    print(f"rows: {len(trainer.train_dataset)}")
