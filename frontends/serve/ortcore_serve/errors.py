"""What a client is told when its request fails."""

from http import HTTPStatus

_MAX_QUOTED = 100


class RequestError(Exception):
    """The message is for the client, so it holds no path. `detail` is for the log alone."""

    status = HTTPStatus.BAD_REQUEST
    grpc_code = "INVALID_ARGUMENT"
    # The id of a request that had one, but could not be decoded.
    request_id = ""

    def __init__(self, message: str, detail: str = "") -> None:
        super().__init__(message)
        self.detail = detail


class Unauthenticated(RequestError):
    status, grpc_code = HTTPStatus.UNAUTHORIZED, "UNAUTHENTICATED"


class Forbidden(RequestError):
    status, grpc_code = HTTPStatus.FORBIDDEN, "PERMISSION_DENIED"


class NotFound(RequestError):
    status, grpc_code = HTTPStatus.NOT_FOUND, "NOT_FOUND"


class WrongMethod(RequestError):
    status = HTTPStatus.METHOD_NOT_ALLOWED


class TooSlow(RequestError):
    status, grpc_code = HTTPStatus.REQUEST_TIMEOUT, "DEADLINE_EXCEEDED"


class TooLarge(RequestError):
    status, grpc_code = HTTPStatus.REQUEST_ENTITY_TOO_LARGE, "RESOURCE_EXHAUSTED"


class UnknownEncoding(RequestError):
    status = HTTPStatus.UNSUPPORTED_MEDIA_TYPE


class Internal(RequestError):
    status, grpc_code = HTTPStatus.INTERNAL_SERVER_ERROR, "INTERNAL"


class Unavailable(RequestError):
    status, grpc_code = HTTPStatus.SERVICE_UNAVAILABLE, "UNAVAILABLE"


def quoted(text: str) -> str:
    """A client's text, escaped and short enough for a message."""
    return repr(text[:_MAX_QUOTED]) + ("..." if len(text) > _MAX_QUOTED else "")
