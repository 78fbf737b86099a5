"""The rewrites that make a call legal for one provider, and the tables that say what each provider takes."""
