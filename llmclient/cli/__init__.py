"""The `llmclient` command."""

import sys

from llmclient.errors import ConfigurationError
from llmclient.extras import needs_extra


def main() -> None:
    """Run the command that `sys.argv` names, and exit with its status."""
    try:
        with needs_extra("cli", "The command"):
            import rich  # noqa: F401
            import typer  # noqa: F401
        from llmclient.cli.app import run

        sys.exit(run(sys.argv[1:]))
    except ConfigurationError as error:
        sys.exit(f"llmclient: {error}")
    except KeyboardInterrupt:
        sys.exit(130)
