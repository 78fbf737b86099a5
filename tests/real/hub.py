"""Fetches the chat model before the tests that need it: `python -m tests.real.hub`.

It prints the status if the hub refuses the model with 403 or 404, and nothing if the model is here. Any other
failure is an error, so that a broken network or a full disk never leaves tests out.
"""

from huggingface_hub import snapshot_download

from llmclient.local import hub_status
from tests.real.servers import MODEL, model_folder

if __name__ == "__main__":
    try:
        snapshot_download(MODEL, allow_patterns=["*.json", "*.safetensors", "*.jinja"])  # For `local:`.
        model_folder()  # For the servers.
    except Exception as error:
        if hub_status(error) not in (403, 404):
            raise
        print(hub_status(error))
