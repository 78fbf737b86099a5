"""Bulk jobs that outlast a process: vendors' batch APIs, and the journal. docs/batches.md is the manual."""

from llmclient.batches.submitted import BatchJob, BatchStatus
from llmclient.batches.terms import Batch

__all__ = ["Batch", "BatchJob", "BatchStatus"]
