"""Sessions and batch jobs on a Ray cluster. Users reach them through `ortcore.cluster`."""
