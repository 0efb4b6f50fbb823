"""Format 3 keeps `cate`'s average, each model's own findings, and what a surrogate index is taught."""

from orthostream.storage.record import Record


def upgrade(root: Record) -> None:
    for estimation in root.find("estimation"):
        estimation.fields["average"] = None
    for audit in root.find("audit"):
        audit.fields["findings"] = {}
    for state in root.find("stream_state"):
        taught = Record("reservoir", {"start": 0, "end": 0, "chunks": []})
        state.fields["surrogacy"] = Record("surrogacy", {"taught": taught, "teachers": 0, "index": None})
