"""A boto3 client for one store, and the credentials that it signs with."""

import os

import boto3
import botocore.session
from botocore import UNSIGNED
from botocore.config import Config
from botocore.credentials import Credentials, RefreshableCredentials

from workflow.spec.location import Location

CONNECTIONS = 16
KEY_VARIABLES = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "AWS_SECURITY_TOKEN")


class Connection:
    """Without credentials, requests are unsigned, so that a public bucket can still be read."""

    def __init__(self, location: Location) -> None:
        self._location, self.process_id = location, os.getpid()
        session = _create_session(location)
        self.credentials: Credentials | None = None if location.anonymous else session.get_credentials()
        settings = Config(
            signature_version=None if self.credentials else UNSIGNED,
            # boto3's own retries last about a second, and stop altogether once a few calls have failed.
            retries={"mode": "standard", "total_max_attempts": 1},
            connect_timeout=min(10, location.timeout),
            read_timeout=location.timeout,
            max_pool_connections=CONNECTIONS,
            s3={"addressing_style": location.addressing},
            # Many servers other than AWS refuse the checksums that boto3 sends unasked.
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
        )
        self.client = session.client("s3", endpoint_url=location.endpoint, config=settings)

    def has_outdated_credentials(self) -> bool:
        """Return whether a new lookup finds other credentials than the client has.

        botocore looks credentials up once. That lookup returns None if the instance metadata service misses its timeout
        of one second, and the keys in a credentials file may be rotated afterwards.
        """
        if self._location.anonymous or isinstance(self.credentials, RefreshableCredentials):
            return False
        try:
            latest = _create_session(self._location).get_credentials()
            if latest is None or self.credentials is None:
                return latest is not None
            return latest.get_frozen_credentials() != self.credentials.get_frozen_credentials()
        except Exception:  # The caller reports the rejected request, and the next one repeats the lookup.
            return False


def _create_session(location: Location) -> boto3.Session:
    for name in KEY_VARIABLES:
        if name in os.environ:  # A secret that was made with `echo`, or saved on Windows, ends in a line break.
            os.environ[name] = os.environ[name].strip()
    core = botocore.session.get_session()
    # No date is ever used, and parsing them takes most of a listing's time.
    core.get_component("response_parser_factory").set_parser_defaults(timestamp_parser=str)
    return boto3.Session(botocore_session=core, profile_name=location.profile, region_name=location.region)
