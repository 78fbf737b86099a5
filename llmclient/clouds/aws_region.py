"""The region of an AWS session or profile."""

import configparser
import contextlib
import functools
import os
import shlex
from typing import Any

from llmclient.clouds.base import setting


def is_session(credentials: Any) -> bool:
    return hasattr(credentials, "get_credentials")


def session_region(session: Any) -> str | None:
    """The region of a boto3 or botocore session. None for anything else."""
    if not is_session(session):
        return None
    # A session whose profile or files are wrong raises here. Signing in reports that, with the reason.
    with contextlib.suppress(Exception):
        if hasattr(session, "get_config_variable"):
            return setting(session.get_config_variable("region"))
        return setting(session.region_name)
    return None


def profile_region(profile: str | None) -> str | None:
    """Read without botocore, which is slow to import and which a Bedrock API key does not need."""
    profile = setting(profile, "AWS_DEFAULT_PROFILE", "AWS_PROFILE") or "default"
    # As in botocore, the credentials file wins over the config file.
    if region := _regions("AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials").get(profile):
        return region
    for section, region in reversed(_regions("AWS_CONFIG_FILE", "~/.aws/config").items()):
        with contextlib.suppress(ValueError):  # The section's name has an unclosed quote.
            if section == profile == "default" or shlex.split(section) == ["profile", profile]:
                return region or None
    return None


def _regions(variable: str, usual_path: str) -> dict[str, str]:
    """The region in each section of a file. A file that is missing or damaged names none."""
    path = os.path.expanduser(os.path.expandvars(os.environ.get(variable, usual_path)))
    try:
        status = os.stat(path)
        return _read(path, status.st_mtime_ns, status.st_size) if os.path.isfile(path) else {}
    except (OSError, ValueError, configparser.Error):
        return {}


@functools.lru_cache(maxsize=8)
def _read(path: str, *version: int) -> dict[str, str]:
    """A chain that is given for one call asks at every call, so a file is parsed only when it changes."""
    parser = configparser.RawConfigParser()
    parser.read(path)
    return {section: parser[section].get("region", "") for section in parser.sections()}
