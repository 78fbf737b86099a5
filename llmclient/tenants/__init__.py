"""Tenants: who they are, and what each provider may be sent for one."""
