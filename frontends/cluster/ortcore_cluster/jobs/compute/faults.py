"""Telling whose fault an error is: a row's, a worker's or the whole job's."""

from ortcore.errors import InvalidArgument


class JobError(InvalidArgument):
    """The model or the user's function does not fit the job, whatever the rows."""


class RowError(Exception):
    """Its message goes into the row's `error` as it is."""


class Killed(Exception):
    """Stands for a call that killed the workers which made it before."""
