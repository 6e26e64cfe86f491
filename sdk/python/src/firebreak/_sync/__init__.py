"""The blocking client. All of it but runtime.py is generated from firebreak._async."""
