"""The credentials, region and endpoint that AWS's own tools would use, as botocore finds them."""

import os
import re
import threading
from typing import Any

from dawam.session.errors import BlobError, StoreUnavailableError, UsageError
from dawam.session.text import one_line


class Aws:
    def __init__(self) -> None:
        import botocore.exceptions
        import botocore.session

        self._errors = botocore.exceptions
        self._new_session = botocore.session.Session
        self._session = self._new_session()
        self._lock = threading.Lock()
        try:
            profile, region = self._session.get_scoped_config(), self._session.get_config_variable("region")
        except self._errors.BotoCoreError as error:
            raise UsageError(f"{one_line(str(error), 300)}. Check AWS_PROFILE and your AWS config file") from None
        variables = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        self.endpoint: str = variables or profile.get("endpoint_url", "")
        if self.endpoint and not re.fullmatch(r"https?://[\w.:\[\]-]+(/\S*)?", self.endpoint):
            source = "AWS_ENDPOINT_URL" if variables else "the AWS profile's endpoint_url"
            raise UsageError(f"{source} must look like https://host or http://host:port")
        self._location = {"endpoint": self.endpoint, "region": os.environ.get("AWS_REGION") or region}
        self._is_unsigned = os.environ.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true", "on", "yes", "y")

    def config(self) -> dict[str, Any]:
        """The settings for obstore. This blocks while credentials are fetched or renewed."""
        config = self._location if self._is_unsigned else self._location | self._credentials()
        return {name: value for name, value in config.items() if value}

    def forget_credentials(self) -> None:
        """Fetch the credentials again on next use. AWS may reject them as expired before their stated expiry."""
        self._session = self._new_session()

    def would_retry(self, status: int, code: str | None, service: str = "s3", operation: str = "GetObject") -> bool:
        """Whether a response is worth a retry, judged by its status or by botocore's standard retry conditions."""
        from botocore.awsrequest import AWSResponse
        from botocore.retries.standard import RetryContext, StandardRetryConditions

        if status >= 500 or status in (408, 429):
            return True
        model = self._session.get_service_model(service).operation_model(operation)
        answer = RetryContext(1, model, {"Error": {"Code": code}}, AWSResponse("", status, {}, None))
        return bool(StandardRetryConditions().is_retryable(answer))

    def _credentials(self) -> dict[str, str | None]:
        try:
            with self._lock:
                found = self._session.get_credentials()
            if found is None:
                raise self._errors.NoCredentialsError
            keys = found.get_frozen_credentials()
        except Exception as error:  # A source may raise anything, as when a credential process prints no JSON.
            failure = StoreUnavailableError if self._is_transient(error) else BlobError
            raise failure(
                f"no AWS credentials for the store: {one_line(str(error), 300).rstrip('.')}. Set AWS_PROFILE, or "
                "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY. With SSO, run: aws sso login"
            ) from None
        return {"access_key_id": keys.access_key, "secret_access_key": keys.secret_key, "token": keys.token}

    def _is_transient(self, error: Exception) -> bool:
        if isinstance(error, self._errors.ClientError):
            status = int(error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0))
            # The error may be from SSO too. STS's conditions suit both, since all but one are common to every service.
            return self.would_retry(status, error.response.get("Error", {}).get("Code"), "sts", "AssumeRole")
        return isinstance(error, self._errors.ConnectionError | self._errors.HTTPClientError)
