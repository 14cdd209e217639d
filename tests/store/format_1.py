"""Turns a new dataset into one of format 1, for tests that need more or other rows than the stored ones have."""

import base64
import json
import zlib
from itertools import pairwise
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from raypack.core.compact import as_compact
from raypack.core.units import ROWS, TRAINED, measure_units, unit_offsets
from raypack.shards.footer import footer_size
from raypack.shards.shard import checksum
from raypack.store.manifest import StoredDataset


def rewrite_as_format_1(folder):
    """Gives the new manifest."""
    dataset, path = StoredDataset(folder), Path(folder, "_manifest.json")
    manifest = json.loads(path.read_text()) | {"format_version": 1, "shards": []}
    del manifest["checksum"], manifest["files"]
    for shard in dataset.shards:
        table = pq.read_table(Path(folder, shard.path)).combine_chunks().replace_schema_metadata()
        data, entry = encoded(table, dataset.shape)
        name = "part-{:08}-{:06}-train.parquet".format(*shard.key)
        Path(folder, shard.path).unlink()
        Path(folder, name).write_bytes(data)
        manifest["shards"].append({"path": name, **entry})
    path.write_text(json.dumps(manifest))
    return manifest


def encoded(table, shape):
    """A shard's bytes, and its entry in the manifest."""
    measures = measure_units(as_compact(table, shape), shape)
    cells = max(sum(len(table[field.column("input_ids")].chunk(0).flatten()) for field in shape.fields), 1)
    units = len(measures)
    per_group = max(1, min(2**18 * units // cells, 1024 * units // len(table)))
    counts = zlib.compress(np.c_[measures[:, ROWS], measures[:, TRAINED:]].astype("<i4").tobytes())
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(sink, table.schema, compression="lz4", write_page_checksum=True) as writer:
        for start, end in pairwise([*unit_offsets(table)[:-1:per_group].tolist(), len(table)]):
            writer.write_table(table.slice(start, end - start), row_group_size=end - start)
        writer.add_key_value_metadata({"raypack.unit_counts": base64.b64encode(counts)})
    data = sink.getvalue().to_pybytes()
    footer = data[-footer_size(data) :]
    entry = {"rows": len(table), "bytes": len(data), "checksum": checksum([data]), "units": units}
    return data, entry | {
        "footer_bytes": len(footer),
        "footer_checksum": checksum([footer]),
        "units_per_group": per_group,
    }
