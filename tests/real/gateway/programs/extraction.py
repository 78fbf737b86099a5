"""instructor streams a tool call's arguments as a typed value, and then the conversation goes on."""

import json
import sys

import anthropic
import instructor
import openai
from pydantic import BaseModel

URL, KEY = sys.argv[1:]


class tide(BaseModel):
    port: str


for client in (
    instructor.from_openai(openai.OpenAI(base_url=f"{URL}/v1", api_key=KEY)),
    instructor.from_anthropic(anthropic.Anthropic(base_url=URL, api_key=KEY)),
):
    history = [{"role": "user", "content": "Which port?"}]
    for _ in range(2):
        *_, last = client.create_partial(
            model="default", max_tokens=2000, response_model=tide, messages=history
        )
        history += [{"role": "assistant", "content": last.port}, {"role": "user", "content": "Sure?"}]
        print(json.dumps(last.port))
