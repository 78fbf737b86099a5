"""A chat service for several shops. From the root of a clone: `uvicorn examples.chat_service.app:app`.

With no settings, scripted providers answer. Set LLMCLIENT_PROVIDERS to use real ones, and
LLMCLIENT_STATE_URL to keep the shops' budgets in Redis.
"""
