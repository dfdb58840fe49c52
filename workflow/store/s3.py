"""A store in an S3 bucket, on AWS or any server that speaks its protocol."""

import base64
import hashlib
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from boto3.s3.transfer import TransferConfig
from botocore.exceptions import ClientError
from s3transfer.manager import TransferManager

from workflow.spec.location import Location
from workflow.store.base import ChangedError, Item, MissingError, StoreError, Survey, UnavailableError
from workflow.store.patience import Patience
from workflow.store.s3_connection import Connection
from workflow.store.s3_errors import DeniedError, failure, refusal

T = TypeVar("T")


class S3Store:
    def __init__(self, location: Location) -> None:
        self.location, self.url = location, location.url
        self._bucket, _, prefix = location.url.removeprefix("s3://").partition("/")
        self._prefix = f"{prefix}/" if prefix else ""
        self._patience = Patience(location.patience)
        self._wants_bare_etags = False
        self._connection: Connection | None = None

    def survey(self) -> Survey:
        return Survey(self.location, list(self.list()))

    def list(self, folder: str = "") -> Iterator[Item]:
        prefix = self._prefix + (f"{folder}/" if folder else "")
        parameters = {"Bucket": self._bucket, "Prefix": prefix}
        while True:
            page = self._ask(folder, lambda: self._client.list_objects_v2(**parameters))
            for found in page.get("Contents", []):
                if not found["Key"].endswith("/"):
                    yield Item(found["Key"].removeprefix(self._prefix), found["ETag"].strip('"'), found["Size"])
            if not page.get("IsTruncated"):
                return
            parameters["ContinuationToken"] = page["NextContinuationToken"]

    def stat(self, key: str) -> Item:
        found = self._ask(key, lambda: self._client.head_object(**self._at(key)))
        return Item(key, found["ETag"].strip('"'), found["ContentLength"])

    def download(self, key: str, path: Path) -> None:
        self._transfer(key, lambda manager: manager.download(self._bucket, self._prefix + key, str(path)))

    def read(self, key: str) -> tuple[bytes, str]:
        def get() -> tuple[bytes, str]:
            found = self._client.get_object(**self._at(key))
            return found["Body"].read(), found["ETag"]

        return self._ask(key, get)

    def sha256(self, key: str) -> str:
        def digest() -> str:
            found = hashlib.sha256()
            for block in self._client.get_object(**self._at(key))["Body"].iter_chunks(2**20):
                found.update(block)
            return found.hexdigest()

        return self._ask(key, digest)

    def write(self, key: str, content: bytes) -> None:
        self._put(key, content)

    def upload(self, key: str, path: Path) -> None:
        self._transfer(key, lambda manager: manager.upload(str(path), self._bucket, self._prefix + key))

    def swap(self, key: str, content: bytes, token: str | None) -> None:
        if token is None:
            return self._put(key, content, IfNoneMatch="*")
        bare = token.strip('"')
        try:
            try:
                self._put(key, content, IfMatch=bare if self._wants_bare_etags else token)
            except ChangedError:
                # Some versions of Ceph refuse the right ETag unless its quotes are left off.
                if self._wants_bare_etags or self.stat(key).version != bare:
                    raise
                self._put(key, content, IfMatch=bare)
                self._wants_bare_etags = True
        except MissingError as error:
            raise ChangedError(str(error)) from None

    def delete(self, key: str) -> bool:
        with suppress(MissingError):
            answer = self._ask(key, lambda: self._client.delete_object(**self._at(key)))
            if answer.get("DeleteMarker"):
                return self._delete_versions(key)
        return True

    def _delete_versions(self, key: str) -> bool:
        """In a bucket with versioning, a deleted file is only hidden behind a marker."""
        prefix = self._prefix + key
        try:
            found = self._ask(key, lambda: self._client.list_object_versions(Bucket=self._bucket, Prefix=prefix))
            versions = [one for one in found.get("Versions", []) if not one["IsLatest"]]
            # The markers go last, so that no version ever comes back into view.
            for version in (*versions, *found.get("DeleteMarkers", [])):
                if version["Key"] == self._prefix + key:
                    self._ask(key, partial(self._client.delete_object, **self._at(key), VersionId=version["VersionId"]))
        except DeniedError:  # By the policy, or by Object Lock.
            return False
        return True

    def _put(self, key: str, content: bytes, **condition: str) -> None:
        parameters = {**self._at(key), "Body": content, "ContentType": "application/json", **condition}
        self._ask(key, lambda: self._client.put_object(**parameters))

    def _transfer(self, key: str, start: Callable[[TransferManager], Any]) -> None:
        def transfer() -> None:
            with TransferManager(self._client, TransferConfig()) as manager:
                start(manager).result()

        self._ask(key, transfer)

    def _at(self, key: str) -> dict[str, str]:
        return {"Bucket": self._bucket, "Key": self._prefix + key}

    def _where(self, key: str) -> str:
        return f"{self.url}/{key}".removesuffix("/")

    @property
    def _client(self) -> Any:
        return self._get_connection().client

    def _get_connection(self) -> Connection:
        """Connect at the first request, and again in a forked child, which must not share its parent's sockets."""
        connection = self._connection
        if connection is None or connection.process_id != os.getpid():
            connection = self._connection = self._create_connection()
        return connection

    def _create_connection(self) -> Connection:
        try:
            connection = Connection(self.location)
        except Exception as error:
            raise failure(self.url, error) from None
        events = connection.client.meta.events
        events.register("before-parameter-build.s3", self._add_parameters)
        # Here, and not around a whole transfer, so that one throttled part does not start a large file anew.
        events.register("needs-retry.s3", self._pause_before_retry)
        return connection

    def _ask(self, key: str, request: Callable[[], T]) -> T:
        """Each request is tried again as it is sent, and here if the response body is cut short."""

        def translated(may_reconnect: bool = True) -> T:
            connection = self._get_connection()
            try:
                return request()
            except Exception as error:
                # Servers report missing or expired credentials with 400, 401 or 403, under many error codes.
                is_rejected = type(failure(self.url, error)) in (DeniedError, StoreError)
                if not (may_reconnect and is_rejected and connection.has_outdated_credentials()):
                    raise self._true_cause(key, error) from None
            self._connection = self._create_connection()
            return translated(may_reconnect=False)

        return self._patience.retrying(translated)

    def _true_cause(self, key: str, error: Exception) -> StoreError:
        operation = error.operation_name if isinstance(error, ClientError) else None
        cause = failure(self._where(key), error)
        if isinstance(error, ClientError) and error.response["Error"].get("Code") == "NoSuchUpload":
            return UnavailableError(str(cause))  # The reply to its last step was lost, or the server forgot it.
        if operation == "HeadObject" and type(cause) in (StoreError, DeniedError):
            try:  # The answer to HEAD has no body, and so no error code.
                self._client.get_object(**self._at(key), Range="bytes=0-0")["Body"].close()
            except Exception as explained:
                cause = failure(self._where(key), explained)
        if not isinstance(cause, DeniedError):
            return cause
        advice = "check the credentials and their policy"
        if not (self._connection and self._connection.credentials):
            advice = "the store is `anonymous`" if self.location.anonymous else "no AWS credentials were found"
        elif not self.location.requester_pays:
            advice += ", and whether the bucket needs `requester_pays`"
        if operation in ("HeadObject", "GetObject"):
            try:
                first = self._client.list_objects_v2(Bucket=self._bucket, Prefix=self._prefix + key, MaxKeys=1)
                if [found["Key"] for found in first.get("Contents", [])] != [self._prefix + key]:
                    return MissingError(f"{self._where(key)}: no such file")
            except Exception:
                return DeniedError(f"{cause}, or it is absent, which S3 tells only those with s3:ListBucket: {advice}")
        return DeniedError(f"{cause}: {advice}")

    def _add_parameters(self, params: dict[str, Any], model: Any, context: dict[str, Any], **_: Any) -> None:
        context["zoofuse_key"] = params.get("Key", params.get("Prefix", "")).removeprefix(self._prefix)
        takes = model.input_shape.members
        if self.location.requester_pays and "RequestPayer" in takes:
            params["RequestPayer"] = "requester"
        if self.location.kms_key and "SSEKMSKeyId" in takes:
            params.update(ServerSideEncryption="aws:kms", SSEKMSKeyId=self.location.kms_key)
        if "Body" in params:
            # Object Lock takes no upload without a checksum, and this is the one that every server knows.
            params["ContentMD5"] = _md5(params["Body"])

    def _pause_before_retry(
        self, response: Any, caught_exception: Exception | None, operation: Any, request_dict: dict[str, Any], **_: Any
    ) -> float | None:
        context = request_dict["context"]
        where = self._where(context["zoofuse_key"])
        if caught_exception:
            cause = failure(where, caught_exception)
        elif response[0].status_code >= 400:
            answer = response[1] | {"ResponseMetadata": {"HTTPStatusCode": response[0].status_code}}
            cause = refusal(where, operation.name, answer)
        else:
            return None
        if not isinstance(cause, UnavailableError):
            return None
        pause = next(context.setdefault("zoofuse_pauses", self._patience.pauses(cause)), None)
        if pause is None:
            raise self._patience.given_up(cause)
        return pause


def _md5(body: Any) -> str:
    digest = hashlib.md5(usedforsecurity=False)
    if isinstance(body, bytes):
        digest.update(body)
    else:
        start = body.tell()
        while block := body.read(2**20):
            digest.update(block)
        body.seek(start)
    return base64.b64encode(digest.digest()).decode()
