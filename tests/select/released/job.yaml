input: {paths: in.jsonl, map: "trimming:trim"}
fields: {ids: {kind: tokens}}
layout: {length: 8}
chunk_mb: 0.0005
runner: local
