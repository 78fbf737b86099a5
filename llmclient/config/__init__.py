"""The client's keyword arguments, from a TOML file or from the environment. One schema checks both."""

from llmclient.config.gateway import read_gateway, read_key_setup
from llmclient.config.schema import read_chain
from llmclient.config.sources import read_environment, read_file

__all__ = ["read_chain", "read_environment", "read_file", "read_gateway", "read_key_setup"]
