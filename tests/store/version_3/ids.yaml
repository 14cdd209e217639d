input: {paths: ids.jsonl}
fields:
  ids: {kind: tokens}
  kind: {kind: value}
layout: {length: 128}
output: {path: ids}
