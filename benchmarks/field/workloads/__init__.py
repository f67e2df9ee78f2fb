"""The workloads, by family."""

from benchmarks.field.workloads import chat, encoder_decoder, file_types, speech, tabular, vision

FAMILIES = {
    "chat": chat.WORKLOADS,
    "encoder-decoder": encoder_decoder.WORKLOADS,
    "speech": speech.WORKLOADS,
    "vision": vision.WORKLOADS,
    "tabular": tabular.WORKLOADS,
    "file-types": file_types.WORKLOADS,
}


def select(words):
    """Pairs of a family and a workload: all, or those with one of `words` in `family/name`."""
    return [
        (family, workload)
        for family, workloads in FAMILIES.items()
        for workload in workloads
        if not words or any(word in f"{family}/{workload.name}" for word in words)
    ]
