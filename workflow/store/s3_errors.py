"""Why an S3 request failed, in our own words.

No text of the server's or of a library's is passed on: some of it repeats the access key, the token or the signed
request. It is only searched for clues.
"""

import re
from collections.abc import Mapping
from typing import Any

from botocore import exceptions as boto
from s3transfer.exceptions import RetriesExceededError, S3DownloadFailedError, S3ValidationError

from workflow.store.base import ChangedError, FullError, MissingError, StoreError, UnavailableError, local_failure

ERROR_CODE = re.compile(r"(KMS\.)?([A-Z]{1,4}[a-z]+)+")
PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
PASSING_CODES = {"RequestTimeout", "SlowDown", "Throttling", "ThrottlingException", "KMS.ThrottlingException"}
FULL_CODES = {"QuotaExceeded", "XMinioStorageFull", "XMinioAdminBucketQuotaExceeded"}
EXPIRED = "the credentials have expired; renew them"
CAUSES = {
    "InvalidObjectState": "it is archived, as in Glacier; restore it, or exclude it",
    "ExpiredToken": EXPIRED,
    "ExpiredTokenException": EXPIRED,
    "TokenRefreshRequired": EXPIRED,
    "InvalidToken": "the session token is not valid",
    "InvalidAccessKeyId": "access is denied: the server does not know the access key",
    "SignatureDoesNotMatch": "access is denied: the secret key is not that of the access key",
    "RequestTimeTooSkewed": "this machine's clock is too far from the server's",
    "NoSuchBucket": "there is no such bucket",
    "PermanentRedirect": "the bucket is in another region; set `region`",
    "AuthorizationHeaderMalformed": "the region or the access key is wrong",
}
FAILURES: dict[type[Exception], tuple[type[StoreError], str]] = {
    boto.ConnectTimeoutError: (UnavailableError, "connecting to the server timed out"),
    boto.ReadTimeoutError: (UnavailableError, "the server's answer timed out"),
    boto.ConnectionError: (UnavailableError, "cannot connect to the server"),
    boto.ConnectionClosedError: (UnavailableError, "the server closed the connection"),
    boto.IncompleteReadError: (UnavailableError, "the server's answer was cut short"),
    boto.ResponseStreamingError: (UnavailableError, "the server's answer was cut short"),
    RetriesExceededError: (UnavailableError, "the download was cut short"),
    S3DownloadFailedError: (ChangedError, "it changed during the download; try again"),
    S3ValidationError: (StoreError, "the server sent another part of it than was asked for"),
    boto.ProfileNotFound: (StoreError, "the AWS profile does not exist"),
    boto.ConfigParseError: (StoreError, "the AWS config or credentials file cannot be parsed"),
    boto.NoCredentialsError: (StoreError, "no AWS credentials were found"),
    boto.PartialCredentialsError: (StoreError, "the AWS credentials lack their access key or their secret key"),
    boto.CredentialRetrievalError: (StoreError, "the source of the AWS credentials gave none"),
    boto.TokenRetrievalError: (StoreError, EXPIRED),
    boto.UnauthorizedSSOTokenError: (StoreError, EXPIRED),
    boto.InvalidRegionError: (StoreError, "the region is not valid"),
    boto.ParamValidationError: (StoreError, "the bucket's name or the key is not valid"),
}


class DeniedError(StoreError):
    """S3 says this of a key that is absent, too, to whoever may not list the bucket."""


def refusal(where: str, operation: str, response: Mapping[str, Any]) -> StoreError:
    """For an answer with an error status."""
    status, details = response["ResponseMetadata"]["HTTPStatusCode"], response.get("Error", {})
    code, clues = str(details.get("Code")), str(details.get("Message")).lower()
    answer = f"{where}: {operation} got HTTP {status}" + (f" ({code})" if ERROR_CODE.fullmatch(code) else "")
    if code in ("404", "NoSuchKey"):
        return MissingError(f"{where}: no such file")
    if code in CAUSES:
        return StoreError(f"{answer}; {CAUSES[code]}")
    if status == 507 or code in FULL_CODES:
        return FullError(f"{answer}; the store is full")
    if status in PASSING_STATUSES or code in PASSING_CODES:
        return UnavailableError(answer)
    if status in (409, 412):
        return ChangedError(f"{where} has changed")
    if code.startswith("KMS.") or "kms:" in clues:
        return StoreError(f"{answer}; the KMS key cannot be used: check its state, kms:Decrypt and kms:GenerateDataKey")
    if status in (401, 403):
        return DeniedError(f"{answer}; access is denied")
    return StoreError(answer)


def failure(where: str, error: BaseException) -> StoreError:
    """For whatever a request raised."""
    if isinstance(error, StoreError):
        return error
    if isinstance(error, boto.ClientError):
        return refusal(where, error.operation_name, error.response)
    if isinstance(error, boto.SSLError) and re.search("CERTIFICATE|WRONG_VERSION", str(error)):
        return StoreError(f"{where}: the server does not speak TLS, or its certificate is not trusted")
    for source, (kind, cause) in FAILURES.items():
        if isinstance(error, source):
            return kind(f"{where}: {cause}")
    if isinstance(error, boto.HTTPClientError) and isinstance(error.kwargs.get("error"), ValueError):
        return StoreError(f"{where}: an AWS credential holds a line break, or another character that cannot be sent")
    if isinstance(error, RuntimeError) and "expired" in str(error):
        return StoreError(f"{where}: {EXPIRED}")
    return local_failure(where, error)
