"""Every use of a private torch or torchao API, and every workaround, each with its reason."""
