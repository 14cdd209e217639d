"""The description of every YAML key. `raypack schema` and the tables of docs/configuration.md are made from these."""

from pydantic import BaseModel

from raypack.config import mixture, schema

# Links are relative to docs/. After a change, run `make docs`.
DESCRIPTIONS: dict[type[BaseModel], dict[str, str]] = {
    schema.Config: {
        "input": "The data to read: one source, a list of sources, or just the paths.",
        "tokenizer": "The tokenizer: a section, or just its name.",
        "fields": (
            "What to take from each record, by name. The default is the column `text`, or `input_ids` for token files."
        ),
        "bucket": "Makes batches of examples that have a similar length.",
        "layout": "How examples are packed or padded into rows.",
        "transform": "How rows become tensors.",
        "output": "Where and how the dataset is stored.",
        "dedup": (
            "`true` drops [exact duplicates](selection.md#dedup). A section with `by` says which fields identify "
            "a record."
        ),
        "chunk_mb": (
            "The MiB of input in a chunk, at most 256. It bounds a worker's memory, and another value gives other rows."
        ),
        "shuffle": (
            "Whether the stored rows, or batches, are shuffled within each chunk. The Loader shuffles in any case."
        ),
        "allow": "[The kinds of finding](errors.md#findings) that do not stop the job. They are still counted.",
        "seed": "The seed for shuffling, sampling and dropout.",
        "runner": (
            "[Where the job runs](clusters.md#runners): `auto`, `local`, `processes` or `ray`. All write the same"
            " bytes."
        ),
        "train": "Any settings for your own script. raypack neither reads nor stores them.",
    },
    schema.SourceConfig: {
        "paths": "A file, folder, glob or URI, or a list of them.",
        "aligned": "In place of `paths`: for each column, a file whose lines match those of the others.",
        "dataset": "In place of `paths`: [a written dataset](selection.md#a-dataset-as-input) to pack again.",
        "source": "With `dataset`: the one source of it to read.",
        "format": (
            "[The files' format](inputs.md#formats): `jsonl`, `json`, `parquet`, `arrow`, `csv`, `tsv`, `lines`, "
            "`documents`, `megatron` or `ids`. `auto` goes by the extension."
        ),
        "encoding": "The name of a Python codec, such as `cp1252`. `auto` is UTF-8, or what a byte-order mark says.",
        "on_bad_record": "`fail` stops at a record that cannot be read. `skip` counts and lists it.",
        "max_bad_share": "The largest share of a source's records that may be skipped.",
        "name": "The source's name in the account and in `loader.sources`.",
        "rename": "New names for columns, as `{theirs: ours}`.",
        "repeat": "How many times the source is read, such as 0.3 or 2.5.",
        "defaults": "For each column, the value to use where a record has none.",
        "where": '[Conditions](selection.md#where) that a record must meet, such as `[score, ">=", 3]`.',
        "map": "[A function](selection.md#map), as `module:name`, from a record to a record, a list of them or None.",
        "map_version": (
            "A version for `map`. While it stays the same, [a rerun](selection.md#reruns) trusts the map and does"
            " not run it again."
        ),
        "ray": "In place of `paths`: `module:function`, which [returns a Ray Dataset](clusters.md#from-ray-data).",
        "id_column": "For a Ray Dataset: the column by which `locate` and `find` name a record.",
        "separator_at": "For `ids`: whether the separator is at the `start` or at the `end` of each document.",
        "decimal_mark": "For numbers that are written as text: `.` or `,`. The other may then group thousands.",
        "date_format": 'For `where`: the pattern of dates that are not in ISO 8601, such as `"%m/%d/%Y"`.',
        "columns": "For CSV and TSV files without a header: the names of all the columns.",
        "delimiter": "For CSV and TSV: one ASCII character, or `\\t`. By default it is found from the header.",
        "separator": (
            "For `lines`: the line between documents, or `blank_line`. For `ids`: the id that ends a document."
        ),
        "dtype": "For `ids`: the type of an array that has no `.npy` header, such as `uint16`.",
        "header_bytes": "For `ids`: the bytes before the first id, such as 1024 for llm.c.",
    },
    schema.TokenizerConfig: {
        "name": "A hub id, a folder, a `tokenizer.json` or a SentencePiece `.model` file.",
        "revision": "The branch, tag or commit of a hub id.",
        "engine": (
            "[The library that tokenizes](tokenizers.md#engines): `auto`, `gigatoken`, `splintr` or `tokenizers`."
        ),
        "special_text": "What a special token's spelling in a record becomes: ordinary `text`, or that `token`.",
        "chat_template": "A Jinja file to use in place of the tokenizer's chat template.",
        "add_tokens": "New tokens, which get the next free ids.",
        "add_special_tokens": "New special tokens, which get the next free ids.",
        "allow_special": "Special tokens that a record may spell, whatever `special_text` says.",
        "src_lang": "For NLLB and mBART: the code of the source language.",
        "tgt_lang": "For NLLB and mBART: the code of the target language.",
        "pad_token": "The padding token, in place of the tokenizer's own.",
        "bos_token": "The token that begins a text, in place of the tokenizer's own.",
        "eos_token": "The token that ends a text, in place of the tokenizer's own.",
        "unk_token": "The unknown token, in place of the tokenizer's own.",
        "pad_id": "The padding token's id.",
        "bos_id": "The id of the token that begins a text.",
        "eos_id": "The id of the token that ends a text.",
        "unk_id": "The unknown token's id.",
        "vocab": (
            "In place of `name`: [a vocabulary file](tokenizers.md#vocabularies) with one token on each line, or "
            "a JSON file of ids."
        ),
        "split": "With `vocab`: how text is cut into tokens. It is `whitespace`, `chars`, `smiles` or `{regex: ...}`.",
        "min_count": "For `raypack vocab`: tokens that occur less often are left out.",
        "max_size": "For `raypack vocab`: the most tokens, special ones included.",
    },
    schema.FieldConfig: {
        "kind": "What the column holds: `text`, `chat`, `words`, `tokens` (ids) or `value` (anything to carry along).",
        "role": "What the model does with it, which decides the labels: `causal`, `encoder`, `decoder` or `tags`.",
        "column": "The column to read. By default it is the field's name.",
        "columns": "For values: several columns of numbers, which become one vector.",
        "template": "In place of `column`: a text with `{column}` placeholders.",
        "prompt": "What goes in front and is not trained on: a column, `{template: ...}` or `{common_with: column}`.",
        "pair": "The column of [a second text](fields.md#pairs), which is joined to the first.",
        "classes": (
            "For values and tags: [the class names](fields.md#classes) in the order of their ids, `auto`, or a "
            "dataset that has them."
        ),
        "objective": (
            "[An objective](objectives.md) in place of next-token prediction: `masked`, `spans`, `infill`, or a "
            "section."
        ),
        "train_on": "For chats: which turns carry the loss. It is `assistant`, `last` or `all`.",
        "turns": (
            "For chats: `separate` cuts a chat into [several examples](chats.md#reasoning-and-agent-traces), and"
            " `together` keeps it as one. `auto` is `separate` where the template rewrites earlier turns."
        ),
        "tools": "For chats: the column of tool definitions. `auto` reads `tools` if it holds some, and `null` none.",
        "system": "For chats: the column of system messages. `auto` reads `system` if it holds text, and `null` none.",
        "history": (
            "For chats: the column of earlier turns, as messages or as pairs of a question and an answer. `auto` reads"
            " `history` if it holds those, and `null` none."
        ),
        "template_args": "For chats: arguments for the chat template, such as `enable_thinking`.",
        "template_args_column": "For chats: the column that holds each record's own template arguments.",
        "generation_prompt": "For chats that are only prompts: whether each ends with the assistant's header.",
        "stop_tokens": "For chats: the tokens at which you will stop generation.",
        "labels": "For tokens: the column of unshifted labels, with -100 where a token is not trained on.",
        "seq_lengths": "For tokens: the column with the lengths of the examples that a record holds.",
        "loss_mask": "For tokens: the column that has 1 where a token is trained on, and otherwise 0.",
        "attention_mask": "For tokens: the column that has 0 where an id is padding, which is then removed.",
        "bos": (
            "Whether each example gets [a start marker](fields.md#start-and-end-markers): `auto`, `true` or `false`."
        ),
        "eos": "Whether each example gets an end marker: `auto`, `true` or `false`.",
        "min_length": "Examples with fewer tokens are dropped.",
        "max_length": "Examples with more tokens are dropped. To cut them instead, see `too_long`.",
        "dtype": "For values: `bool`, `int32`, `int64`, `float32`, `float64` or `string`.",
        "per_token": (
            "For values: the field for whose tokens this one has [an entry each](fields.md#a-value-for-each-token)."
        ),
        "pad_value": "The id that pads this field. By default it is the pad token, else the EOS, else 0.",
        "tokenizer": "A tokenizer for this field, in place of the job's.",
        "length": "This field's own `layout.length`.",
        "too_long": "This field's own `layout.too_long`.",
        "truncation_side": "This field's own `layout.truncation_side`.",
        "shift": "This field's own `transform.shift`.",
        "dropout": "This field's own `transform.dropout`.",
    },
    schema.ObjectiveConfig: {
        "name": "`masked`, `spans` or `infill`.",
        "rate": (
            "The share of tokens that is hidden (0.15 by default) or, for `infill`, of documents that are "
            "rearranged (0.5)."
        ),
        "mean_span": "For `spans`: the mean length of a span.",
        "anywhere": (
            "For `spans`: whether spans may lie anywhere. Under T5's own rule, the last one always ends the text. "
            "`auto` follows that rule, except in texts that have only one span."
        ),
        "spm_rate": "For `infill`: the share of rearranged documents that get the suffix first.",
        "tokens": "The mask token, the sentinels or the infill markers, where their spelling is not a usual one.",
    },
    schema.BucketConfig: {
        "boundaries": "The buckets' widths, rising and inclusive, or `auto`.",
        "max_tokens": "The most rows × width in one device's batch, in each field. Give either this or `batch_size`.",
        "batch_size": "The rows in a batch, or a list with a number for each bucket.",
        "longest_first": "Whether a batch's rows are sorted by falling length, as packed RNN sequences need.",
    },
    schema.LayoutConfig: {
        "mode": "`pack` puts several examples in a row, and `pad` puts one.",
        "length": "The most tokens in a row.",
        "algorithm": (
            "[How rows are packed](layout.md#packing): `auto` (the fewest rows), `best_fit`, `first_fit` or `concat`."
        ),
        "max_segments": "The most examples, or pieces of examples, in a row.",
        "too_long": (
            "[What happens to an example that is too long](layout.md#examples-that-are-too-long): `auto`, "
            "`split`, `truncate`, `drop`, `drop_turns` or `fail`."
        ),
        "truncation_side": "The end that `truncate` cuts off: `right` or `left`.",
        "pad_to": "The width to pad to: the `length`, a batch's `longest` row, or `auto`.",
        "pad_side": "The side that padding goes on: `right` or `left`.",
        "pad_multiple": "Widths below `length` are rounded up to a multiple of this.",
        "segment_multiple": (
            "Each segment is padded to a multiple of this, as [context parallelism](parallelism.md#megatron) needs."
        ),
    },
    schema.TransformConfig: {
        "shift": "Whether batches also have `shift_labels`.",
        "isolate": (
            "`false` makes each packed row [one sequence](transform.md#rows-as-one-sequence), whose examples see "
            "each other."
        ),
        "dropout": (
            "The share of tokens that is replaced in `noised_input_ids`. Encoder and tag fields get it only if "
            "they set it."
        ),
        "dropout_unit": "`token` draws for each token, and `step` for each time step across a batch.",
        "dropout_token": "The token or id that replaces a dropped one. `auto` is the unknown token.",
        "device": "Where [transform actors](clusters.md#transform-actors) run: `auto`, `cpu` or `cuda`.",
        "actors": "The number of transform actors.",
        "gpus_per_actor": "Each actor's share of a GPU, up to 1.",
        "wait_for_gpus": (
            "With `device: cuda`: whether to wait for an autoscaler, rather than fail where there is no GPU."
        ),
    },
    schema.OutputConfig: {
        "path": "The folder or URI to write the dataset to.",
        "form": "`compact` stores ids and lengths. `tensors` stores padded rows with all their columns.",
        "validation": (
            "The share of records to [hold out](format.md#validation) into `<path>-validation`, or a section with"
            " `share` and `by`."
        ),
    },
    mixture.Mixture: {
        "sources": "The datasets by name. Each is a folder or URI, or a section with `path`, `source` and `commit`.",
        "weights": (
            "A number for every source, and 0 to leave one out. By default each source weighs as much as it holds."
        ),
        "weigh": "What the weights are shares of: `tokens` or `trained_tokens`.",
        "tokens": "The length of an epoch in tokens. By default it ends when a source would start its second pass.",
        "max_passes": "A plan that needs more passes over a source in one epoch is refused before its first step.",
        "stages": "Later weights. Each stage has `from_tokens` and `weights`.",
        "seed": "The seed for the order and for dropout, unless the Loader is given one.",
        "train": "Any settings for your own script.",
    },
    mixture.MixtureSource: {
        "path": "The dataset's folder or URI.",
        "source": "The one input source of that dataset to draw from.",
        "commit": "The commit to read, of a dataset that has been appended to. By default it is the latest.",
    },
    mixture.MixtureStage: {
        "from_tokens": "The tokens of the epoch after which this stage begins.",
        "weights": "A number for every source.",
    },
    schema.DedupConfig: {
        "by": "The fields or columns that identify a record.",
    },
    schema.ValidationConfig: {
        "share": "The share of records, or of groups, to hold out.",
        "by": "The fields or columns whose values keep records on one side of the split.",
    },
    schema.PromptTemplate: {
        "template": "The prompt, with `{column}` placeholders.",
    },
    schema.CommonStart: {
        "common_with": "Another column. The prompt is the start that both have in common.",
    },
    schema.SplitRegex: {
        "regex": "A Python pattern whose matches are the tokens.",
    },
}
