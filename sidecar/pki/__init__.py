"""Certificates, keys, and the OpenSSL contexts that are made of them."""
