"""A client's chain behind OpenAI's and Anthropic's APIs. It has no routing, retries or budgets of its own."""
