input:
- name: path
  paths: /tmp/raypack-version-1/texts.jsonl
  format: jsonl
  encoding: utf-8
  on_bad_record: skip
  max_bad_share: 0.5
  rename: {text: device}
  repeat: 1.5
tokenizer: {name: openai-community/gpt2, special_text: token, pad_id: 7}
fields:
  paths: {role: encoder, template: 'say {device}', bos: true, eos: false, length: 32,
    too_long: drop, pad_value: 5, dropout: 0.1}
  tokenizer:
    role: decoder
    column: device
    prompt: {template: '{device} '}
    shift: false
    tokenizer: {vocab: /tmp/raypack-version-1/vocab.txt, split: chars}
  actors: {kind: value, column: device, dtype: string}
bucket:
  boundaries: [16, 32]
  batch_size: [4, 3, 2]
  longest_first: true
layout: {mode: pad, length: 64, algorithm: best_fit, max_segments: 3, too_long: truncate,
  pad_to: length, pad_side: left, pad_multiple: 4}
transform: {shift: true, dropout: 0.2, dropout_unit: step, dropout_token: 3, device: cpu,
  actors: 2, gpus_per_actor: 0.5, wait_for_gpus: true}
output: {path: /tmp/raypack-version-1/every_key, form: tensors, validation: 0.1}
chunk_mb: 2
shuffle: false
seed: 9
train: {epochs: 2}
